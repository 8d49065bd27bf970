"""Fast-forwards a whole timing run, where the schedule follows from slots and the token budget alone.

It gives the same steps as the engine's SimPy processes, and a property test holds it to that. `applies.py` says
which runs it can take. If the KV pool turns out to matter, its work is dropped and the processes run instead.
"""
