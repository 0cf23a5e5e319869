// node-postgres with a schema per tenant. Prints the rows read, the wrong ones, and the notifications heard.
const { once } = require("node:events");
const { Client } = require("pg");

const tally = { rows: 0, wrong: 0, heard: 0 };

async function serve(tenant) {
  const timeout = 20 + tenant;
  const client = new Client({ connectionString: process.argv[2], statement_timeout: timeout * 1000 });
  await client.connect();
  await client.query(`set search_path = t${tenant}`);
  await client.query({ name: "listen", text: `listen "c${tenant}"` });
  const text = "select tenant, current_setting('statement_timeout') as timeout from item where id > $1";
  for (let turn = 0; turn < 20; turn++) {
    for (const row of (await client.query({ name: "items", text, values: [0] })).rows) {
      tally.rows++;
      tally.wrong += row.tenant !== tenant || row.timeout !== `${timeout}s`;
    }
  }
  await Promise.all([once(client, "notification"), client.query("select pg_notify($1, '')", [`c${tenant}`])]);
  tally.heard++;
}

Promise.all([0, 1, 2, 3, 4, 5, 6, 7].map(serve)).then(() => {
  console.log(tally.rows, tally.wrong, tally.heard);
  process.stdin.on("end", process.exit).resume();
});
