<?php
// Symfony Messenger: enqueues the scenario of scenario.py, and runs a worker.
require 'Symfony/Component/Messenger/autoload.php';
require 'Symfony/Component/Messenger/Bridge/Redis/autoload.php';
require 'Symfony/Component/EventDispatcher/autoload.php';
require 'Psr/Container/autoload.php';

use Symfony\Component\EventDispatcher\EventDispatcher;
use Symfony\Component\Messenger\Bridge\Redis\Transport\{Connection, RedisTransport};
use Symfony\Component\Messenger\EventListener\SendFailedMessageForRetryListener;
use Symfony\Component\Messenger\Handler\HandlersLocator;
use Symfony\Component\Messenger\Middleware\HandleMessageMiddleware;
use Symfony\Component\Messenger\Retry\MultiplierRetryStrategy;
use Symfony\Component\Messenger\Stamp\DelayStamp;
use Symfony\Component\Messenger\{Envelope, MessageBus, Worker};

class Job
{
    public function __construct(public string $name) {}
}

class SingleServiceContainer implements Psr\Container\ContainerInterface
{
    public function __construct(private object $service) {}
    public function get(string $id): object { return $this->service; }
    public function has(string $id): bool { return true; }
}

function recordEvent(string $name): void
{
    file_put_contents(getenv('EVENT_FILE'), sprintf("%s %f\n", $name, microtime(true)), FILE_APPEND);
}

function runJob(Job $job): void
{
    if ($job->name === 'flaky' && !str_contains(file_get_contents(getenv('EVENT_FILE')), 'failed ')) {
        recordEvent('failed');
        throw new RuntimeException('the first attempt fails');
    }
    recordEvent($job->name);
}

$url = parse_url(getenv('SERVER_URL'));
$options = ['dbindex' => (int) ltrim($url['path'], '/'), 'delete_after_ack' => true];
$transport = new RedisTransport(Connection::fromDsn("redis://{$url['host']}:{$url['port']}/jobs", $options));
for ($number = 0; $number < (int) getenv('JOB_COUNT'); $number++) {
    $transport->send(new Envelope(new Job("job-$number")));
}
$transport->send(new Envelope(new Job('flaky')));
recordEvent('scheduled');
$transport->send(new Envelope(new Job('delayed'), [new DelayStamp(2000)]));

$dispatcher = new EventDispatcher();
$dispatcher->addSubscriber(new SendFailedMessageForRetryListener(
    new SingleServiceContainer($transport),
    new SingleServiceContainer(new MultiplierRetryStrategy(2, 100)),
));
$bus = new MessageBus([new HandleMessageMiddleware(new HandlersLocator([Job::class => ['runJob']]))]);
(new Worker(['jobs' => $transport], $bus, $dispatcher))->run(['sleep' => 100000]);
