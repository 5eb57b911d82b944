"""Several processes that act as one proxy: each reads, counts and relays, and one decides.

Every process has an admission core, and is in one of two states (`core`):

- It *decides*, for its own requests and for those of any *guests* (`fleet.guest`).
- It *follows* another process. Its waiting requests are booked there, and its own core only
  mirrors what runs. So it can charge a request without asking, and decide again at any moment.

A follower that joins tells all that it has running and waiting, and a decider that loses a guest
forgets all of that guest's. So the decider's state is soft, and nothing leaks or counts twice for
longer than it takes to notice a silence.

Workers follow the process that started them. Between hosts, the store's lease says who decides,
and the store carries the `messages` (`fleet.hosts`). No body or stream ever crosses, and a
prompt only as a hash for each block (`veil`).
"""
