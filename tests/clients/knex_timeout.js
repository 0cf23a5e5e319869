// knex cancels a slow query on its timeout. Prints the error, and what the same connection answers next.
const knex = require("knex")({ client: "pg", connection: process.argv[2], pool: { min: 1, max: 1 } });

async function main() {
  await knex.raw("set app.mark = 'kept'");
  const error = await knex.raw("select pg_sleep(600)").timeout(500, { cancel: true }).catch((error) => error);
  const { rows } = await knex.raw("select current_setting('app.mark', true) as mark");
  console.log(JSON.stringify([error.message, rows[0].mark]));
  await knex.destroy();
}

main();
