"""Object storage: paths in a bucket, and the requests behind them."""
