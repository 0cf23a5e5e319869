"""`pgweir demo`, and the throwaway servers that it shares with tests and benchmarks."""
