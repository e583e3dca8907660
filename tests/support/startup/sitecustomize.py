"""Python imports this as it starts, in the processes that the tests start.

Importing torch and NeMo makes millions of objects and almost no garbage. At its default threshold, the
garbage collector adds a sixth to that time.
"""

import gc

gc.set_threshold(100_000)
