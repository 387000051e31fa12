"""The forecasting models, and the tracking, histories and crowd counts that they rest on.

Nothing here uses the network, reads a clock or touches users' stored state. Files are used in
three ways: `adaptive` reads its starting weights, `hgarn` reads and writes model folders, and `jit`
reads this package's sources and keeps compiled code on disk. Time zones come from the system's or
an installed database. Importing `jit` also registers a listener with Numba, which logs one message
when compiling begins.
"""
