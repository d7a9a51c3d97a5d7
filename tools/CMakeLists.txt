# The kiln command and the benchmarks.
