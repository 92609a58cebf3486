"""Links between simulated hosts. Unlike TCP, they can drop, duplicate and reorder frames."""

from functools import partial

from tidelog_node.transport.link import Link


class FakeLink(Link):
    def __init__(self, network, host, handler, is_outbound):
        super().__init__(is_outbound)
        self.network = network
        self.host = host
        self.handler = handler or host.replica.link_handler
        self.remote_link = None
        self.is_open = True
        # The arrival time of the last frame, by urgency. Frames of equal urgency stay in order.
        self.arrivals_ms = {False: 0.0, True: 0.0}

    def send(self, frame, is_urgent):
        if self.is_open:
            self.network.send_frame(self, frame, is_urgent)

    def is_send_buffer_full(self):
        return False

    def close(self):
        if self.is_open:
            simulator = self.network.simulator
            self.is_open = False
            self.host.links.remove(self)
            simulator.call_later(0, partial(self.handler.on_link_closed, self), self.host)
            if self.get_route() not in self.network.cut_routes:
                simulator.call_later(
                    self.network.sample_delay_ms(), self.remote_link.close, self.remote_link.host
                )

    def get_route(self):
        return self.host.server.name, self.remote_link.host.server.name

    def receive(self, frame):
        if self.is_open:
            self.handler.on_frame(self, frame)


class Network:
    def __init__(self, simulator):
        self.simulator = simulator
        self.servers_by_address = {}
        self.latency_ms = simulator.random.choice((0.2, 2, 10))
        # The probability that a frame is dropped, duplicated or delayed.
        self.fault_probability = 0.0
        # Routes, as (sender, recipient), on which frames are dropped, and on which they are held.
        self.cut_routes = set()
        self.stalled_routes = set()
        # If set, it receives each link and frame, and returns True if it takes over the delivery.
        self.intercept_frame = None
        self._stalled_frames = []

    def list_routes(self):
        names = [server.name for server in self.servers_by_address.values()]
        return [(a, b) for a in names for b in names if a != b]

    def sample_delay_ms(self):
        return self.latency_ms * (0.5 + self.simulator.random.random())

    def dial(self, host, address, handler):
        self.simulator.call_later(
            self.sample_delay_ms(), partial(self._connect, host, address, handler), host
        )

    def send_frame(self, link, frame, is_urgent):
        simulator, route = self.simulator, link.get_route()
        if route in self.cut_routes or (self.intercept_frame and self.intercept_frame(link, frame)):
            return
        arrive = partial(link.remote_link.receive, frame)
        if route in self.stalled_routes:
            self._stalled_frames.append((arrive, link.remote_link.host))
            return
        if self.fault_probability and simulator.random.random() < self.fault_probability:
            for _ in range(simulator.random.randrange(3)):
                simulator.call_later(
                    simulator.random.expovariate(1 / 150), arrive, link.remote_link.host
                )
            return
        arrival_ms = max(
            simulator.now_ms + self.sample_delay_ms(), link.arrivals_ms[is_urgent] + 0.001
        )
        link.arrivals_ms[is_urgent] = arrival_ms
        simulator.call_later(arrival_ms - simulator.now_ms, arrive, link.remote_link.host)

    def heal(self):
        """Restore every route. The held frames arrive in random order."""
        self.fault_probability, self.cut_routes, self.stalled_routes = 0.0, set(), set()
        for arrive, host in self._stalled_frames:
            self.simulator.call_later(self.simulator.random.uniform(0, 20), arrive, host)
        self._stalled_frames = []

    def _connect(self, host, address, handler):
        server = self.servers_by_address.get(address)
        if server is None or server.host is None:
            return
        outbound = FakeLink(self, host, handler, True)
        inbound = FakeLink(self, server.host, None, False)
        outbound.remote_link, inbound.remote_link = inbound, outbound
        if {outbound.get_route(), inbound.get_route()} & (self.cut_routes | self.stalled_routes):
            return
        for link in (outbound, inbound):
            link.host.links.append(link)
            self.simulator.call_later(0, partial(link.handler.on_link_opened, link), link.host)
