// node-postgres clients that read until the input ends. Prints the number of wrong rows.
const { Client } = require("pg");

let wrong = 0;
let going = true;

async function read(number) {
  const client = new Client({ connectionString: process.argv[2] });
  await client.connect();
  for (let turn = 0; going; turn++) {
    const value = `${number}/${turn}`;
    wrong += (await client.query("select $1::text as value", [value])).rows[0].value !== value;
  }
  await client.end();
}

process.stdin.on("end", () => (going = false)).resume();
Promise.all([0, 1, 2, 3, 4, 5, 6, 7].map(read)).then(() => console.log(wrong));
