// A small work queue on node-redis. It produces on one port and consumes on another.
const { createClient } = require("redis");

async function main() {
  const [producer, worker] = process.argv.slice(2).map((port) =>
    createClient({ url: `redis://127.0.0.1:${port}/2`, name: "node-example" }),
  );
  await Promise.all([producer.connect(), worker.connect()]);
  await producer.xGroupCreate("jobs", "workers", "$", { MKSTREAM: true });
  const reading = worker.xReadGroup("workers", "first", { key: "jobs", id: ">" }, { BLOCK: 0 });
  await producer.multi().xAdd("jobs", "*", { job: "a" }).xAdd("jobs", "*", { job: "b" }).exec();
  const [{ messages }] = await reading;
  const acked = await worker.xAck("jobs", "workers", messages[0].id);
  const claimed = await producer.xAutoClaim("jobs", "workers", "second", 0, "0");
  console.log(
    JSON.stringify({
      read: messages.map((entry) => entry.message.job),
      acked,
      claimed: claimed.messages.map((entry) => entry.message.job),
      pending: (await worker.xPending("jobs", "workers")).pending,
      length: (await worker.xInfoStream("jobs")).length,
    }),
  );
  await Promise.all([producer.quit(), worker.quit()]);
}

main();
