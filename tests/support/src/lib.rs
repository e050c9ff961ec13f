//! Real servers and Shardgate processes for tests and the benchmark.
