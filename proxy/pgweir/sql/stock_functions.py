"""The effects of the built-in and contrib functions that touch session state.

The list comes from the catalogs of versions 15 and 18, and has the older names too. `set_config` is not here, since
its effects depend on its arguments.
"""

from typing import Final

from pgweir.sql import effects as fx
from pgweir.sql.effects import Effects


def _each(names: bytes, flags: int) -> dict[bytes, Effects]:
    return dict.fromkeys(names.split(), Effects(flags))


def _sets(name: bytes) -> Effects:
    effects = Effects()
    effects.names.add(name)
    return effects


# Matched by name alone, in every database.
BUILT_IN: Final = {
    **_each(b"pg_advisory_lock pg_advisory_lock_shared pg_try_advisory_lock pg_try_advisory_lock_shared", fx.PINS),
    **_each(
        b"pg_create_physical_replication_slot pg_create_logical_replication_slot"
        b" pg_copy_physical_replication_slot pg_copy_logical_replication_slot",
        fx.SLOTS,
    ),
    **_each(
        b"setseed pg_backup_start pg_start_backup pg_replication_origin_session_setup"
        b" pg_replication_origin_xact_setup dblink_connect dblink_connect_u",
        fx.UNTRACKED | fx.NEEDS_RECONNECT,
    ),
    **_each(b"currval lastval", fx.READS_SEQUENCES),
    **_each(b"pg_notify", fx.NOTIFIES),
    **_each(b"pg_cancel_backend pg_terminate_backend", fx.SIGNALS),
    **_each(b"query_to_xml query_to_xml_and_xmlschema ts_stat", fx.UNREADABLE | fx.RUNS_ARGUMENTS),
    # These read relations that are given as values, or run SQL in only some of their forms.
    **_each(
        b"ts_rewrite table_to_xml table_to_xml_and_xmlschema schema_to_xml schema_to_xml_and_xmlschema"
        b" database_to_xml database_to_xml_and_xmlschema",
        fx.UNREADABLE,
    ),
}

# Matched by name, but only where the catalog has a C function of that name.
OF_EXTENSIONS: Final = {
    b"set_limit": _sets(b"pg_trgm.similarity_threshold"),
    **_each(b"dblink_connect dblink_connect_u isn_weak sepgsql_setcon", fx.UNTRACKED | fx.NEEDS_RECONNECT),
    **_each(b"crosstab crosstab2 crosstab3 crosstab4", fx.UNREADABLE | fx.RUNS_ARGUMENTS),
    **_each(b"connectby xpath_table check_foreign_key dblink_build_sql_insert dblink_build_sql_update", fx.UNREADABLE),
    **_each(b"_st_mapalgebra", fx.UNREADABLE),
    **_each(b"triggered_change_notification", fx.NOTIFIES),
}

# Extensions whose other C functions leave no session state, and whose dynamic SQL leaves none either.
KNOWN_EXTENSIONS: Final = frozenset(
    b"""adminpack amcheck autoinc bloom btree_gin btree_gist citext cube dblink dict_int dict_xsyn earthdistance
    file_fdw fuzzystrmatch hstore insert_username intagg intarray isn lo ltree moddatetime old_snapshot pageinspect
    pg_buffercache pg_freespacemap pg_logicalinspect pg_prewarm pg_stat_statements pg_surgery pg_trgm pg_visibility
    pg_walinspect pgcrypto pgrowlocks pgstattuple plpgsql plpython3u postgres_fdw refint seg sslinfo tablefunc tcn
    tsm_system_rows tsm_system_time unaccent uuid-ossp xml2

    address_standardizer postgis postgis_raster postgis_sfcgal postgis_tiger_geocoder postgis_topology""".split()
)
