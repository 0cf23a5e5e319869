"""Selects as ORMs write them: 1 to 2 kB, with joins, and with every column quoted, qualified and often renamed."""

ROWS = 10_000
STAMPS = "created_at timestamptz, updated_at timestamptz, deleted_at timestamptz, lock_version int"
TABLES = {
    "shop_customer": "id int, reference text, email text, first_name text, last_name text, phone_number text, "
    "preferred_language text, time_zone text, is_active bool, accepts_marketing bool, last_login_at timestamptz",
    "shop_address": "id int, customer_id int, street_line_1 text, street_line_2 text, city text, region text, "
    "postal_code text, country_code text, is_default bool",
    "shop_order": "id int, reference text, customer_id int, shipping_address_id int, status text, currency text, "
    "subtotal_cents int, tax_cents int, total_cents int, placed_at timestamptz, shipped_at timestamptz",
    "shop_orderline": "id int, order_id int, product_id int, quantity int, unit_price_cents int, discount_cents int",
    "shop_product": "id int, reference text, title text, description text, price_cents int, weight_grams int, "
    "stock_quantity int, is_published bool",
}
COLUMNS = {table: [each.split() for each in f"{text}, {STAMPS}".split(", ")] for table, text in TABLES.items()}
VALUES = {"int": "n", "text": "n::text", "bool": "true", "timestamptz": "now()"}


def _create(table: str) -> str:
    values = [f"{'NULL::' + kind if name == 'deleted_at' else VALUES[kind]} AS {name}" for name, kind in COLUMNS[table]]
    keys = [name for name, _ in COLUMNS[table] if name in ("id", "reference", "customer_id", "order_id")]
    indexes = "".join(f"CREATE UNIQUE INDEX ON {table} ({key});" for key in keys)
    return f"CREATE TABLE {table} AS SELECT {', '.join(values)} FROM generate_series(1, {ROWS}) AS n; {indexes}"


def _columns(pattern: str, *tables: str) -> str:
    return ", ".join(
        pattern.format(table=table, column=column, t=t, c=c)
        for t, table in enumerate(tables)
        for c, (column, _) in enumerate(COLUMNS[table])
    )


SCHEMA = "".join(map(_create, TABLES))
DJANGO = '"{table}"."{column}"'
RAILS = DJANGO + " AS t{t}_r{c}"
SQLALCHEMY = "{table}.{column} AS {table}_{column}"
SEQUELIZE = DJANGO + ' AS "{table}.{column}"'
PRISMA = '"public".' + DJANGO
STATEMENTS = [
    f"""SELECT {_columns(DJANGO, "shop_order", "shop_customer", "shop_address")} FROM "shop_order"
    INNER JOIN "shop_customer" ON ("shop_order"."customer_id" = "shop_customer"."id")
    LEFT OUTER JOIN "shop_address" ON ("shop_order"."shipping_address_id" = "shop_address"."id")
    WHERE ("shop_order"."deleted_at" IS NULL AND "shop_order"."reference" = :text) LIMIT 21""",
    f"""SELECT {_columns(RAILS, "shop_customer", "shop_address")} FROM "shop_customer"
    LEFT OUTER JOIN "shop_address" ON "shop_address"."customer_id" = "shop_customer"."id"
    WHERE "shop_customer"."id" = :id AND "shop_customer"."is_active" = TRUE
    /*action='show',application='Shop',controller='customers'*/""",
    f"""SELECT {_columns(SQLALCHEMY, "shop_orderline", "shop_product")} FROM shop_orderline
    JOIN shop_product ON shop_product.id = shop_orderline.product_id
    WHERE shop_orderline.order_id = :id AND shop_orderline.quantity >= :least ORDER BY shop_orderline.id""",
    f"""SELECT {_columns(SEQUELIZE, "shop_order", "shop_orderline")} FROM "shop_order" AS "shop_order"
    LEFT OUTER JOIN "shop_orderline" AS "shop_orderline" ON "shop_order"."id" = "shop_orderline"."order_id"
    AND ("shop_orderline"."deleted_at" IS NULL) WHERE "shop_order"."customer_id" = :id
    ORDER BY "shop_order"."placed_at" DESC""",
    f"""SELECT {_columns(PRISMA, "shop_customer", "shop_order")} FROM "public"."shop_customer"
    LEFT JOIN "public"."shop_order" ON ("public"."shop_order"."customer_id") = ("public"."shop_customer"."id")
    WHERE ("public"."shop_customer"."reference" = :text AND 1=1) LIMIT :least OFFSET 0""",
    f"""SELECT {_columns(DJANGO, "shop_product", "shop_orderline")},
    COALESCE("shop_orderline"."discount_cents", 0) AS "discount", UPPER("shop_product"."title") AS "heading"
    FROM "shop_orderline" INNER JOIN "shop_product" ON ("shop_orderline"."product_id" = "shop_product"."id")
    WHERE ("shop_orderline"."order_id" IN (:id, :other) AND "shop_product"."is_published")
    ORDER BY "shop_product"."title" ASC""",
]
VARIABLES = f"\\set id random(1, {ROWS})\n\\set other random(1, {ROWS})\n\\set least random(1, 20)\n"


def scripts(inlined: bool) -> tuple[str, ...]:
    """One pgbench script for each statement. With the simple protocol, pgbench fills variables in, even in quotes."""
    text = "':id'" if inlined else ":id"
    return tuple(f"{VARIABLES}{' '.join(each.split()).replace(':text', text)};\n" for each in STATEMENTS)
