"""Raft consensus without I/O or a clock: messages and ticks go in, and work for a driver comes out.

Section numbers (§) refer to Ongaro's dissertation, "Consensus: Bridging Theory and Practice". Start
at `core.py`, which lists the driver's tasks. The core departs from the dissertation in five ways:

- Deferred replication (`leader.py`): a follower that the quorum does not need receives entries once
  per tick, so it syncs many small entries at once.
- Staggered elections (`election.py`): when the connection to the leader breaks, voters campaign in
  order of ID without waiting for the election timeout, so failover takes a few ticks.
- A PreVote tie-break (`election.py`): of two simultaneous pre-candidates with equal logs, only the
  lower ID proceeds, so they do not split the vote.
- Heartbeats are a message of their own (`messages.py`), and their responses do not wait for the
  disk, so a slow sync causes no election and delays no read.
- The leader may move a follower's match index backwards (`leader.py`), so a follower that discarded
  a corrupt last batch as a torn write receives it again.
"""
