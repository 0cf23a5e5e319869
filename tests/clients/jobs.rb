# A job runner with 10 threads and 4 more for async queries. Its arguments are a URL and the size of its own pool.
require "active_record"

ActiveRecord::Base.establish_connection(url: ARGV[0], pool: ARGV[1].to_i, checkout_timeout: 0.5)

class Job < ActiveRecord::Base; end

Job.count # the main thread keeps a connection too
worked = Queue.new
finish = Queue.new
threads = Array.new(14) do |number|
  Thread.new do
    20.times { Job.transaction { Job.find(Job.create!(thread: number).id) } }
    worked << :done
    finish.pop # as in a long job, the thread keeps its connection
  rescue ActiveRecord::ConnectionTimeoutError
    worked << :starved
  end
end
outcomes = Array.new(threads.size) { worked.pop }
puts "#{outcomes.count(:done)} done, #{outcomes.count(:starved)} starved"
$stdout.flush
$stdin.gets
