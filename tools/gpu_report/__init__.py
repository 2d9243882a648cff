"""`make gpu-report`: everything that a GPU can tell about the pack, in one short run.

`__main__` shares the time among the stages, and `pool` runs their jobs in processes that may crash or hang. `worker` is
such a process, and `jobs`, `decoder` and `suite` are what it does. `report` writes the results, and `published` reads
them for the manual.
"""
