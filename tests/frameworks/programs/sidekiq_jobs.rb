# Sidekiq: `sidekiq -r ./sidekiq_jobs.rb` enqueues the scenario of scenario.py, and runs it.
require "sidekiq"

def record_event(name)
  File.write(ENV["EVENT_FILE"], "#{name} #{Time.now.to_f}\n", mode: "a")
end

class ScenarioJob
  include Sidekiq::Job
  sidekiq_retry_in { 1 }

  def perform(name)
    if name == "flaky" && !File.read(ENV["EVENT_FILE"]).include?("failed ")
      record_event("failed")
      raise "the first attempt fails"
    end
    record_event(name)
  end
end

Sidekiq.configure_server do |config|
  config.redis = { url: ENV["SERVER_URL"] }
  config.options[:poll_interval_average] = 0.2
  config.on(:startup) do
    ENV["JOB_COUNT"].to_i.times { |number| ScenarioJob.perform_async("job-#{number}") }
    ScenarioJob.perform_async("flaky")
    record_event("scheduled")
    ScenarioJob.perform_in(2, "delayed")
  end
end
