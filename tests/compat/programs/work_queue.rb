# A small work queue on ruby-redis. It produces on one port and consumes on another.
require "json"
require "redis"

producer, worker = ARGV.map { |port| Redis.new(port: port.to_i, db: 2, id: "ruby-example") }
producer.xgroup(:create, "jobs", "workers", "$", mkstream: true)
reading = Thread.new { worker.xreadgroup("workers", "first", "jobs", ">", block: 30_000) }
producer.multi { |multi| %w[a b].each { |job| multi.xadd("jobs", { job: job }) } }
entries = reading.value["jobs"]
acked = worker.xack("jobs", "workers", entries[0][0])
claimed = producer.xautoclaim("jobs", "workers", "second", 0, "0")
puts JSON.generate(
  read: entries.map { |_, fields| fields["job"] },
  acked: acked,
  claimed: claimed["entries"].map { |_, fields| fields["job"] },
  pending: worker.xpending("jobs", "workers")["size"],
  length: worker.xinfo(:stream, "jobs")["length"]
)
