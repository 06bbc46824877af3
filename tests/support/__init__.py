"""What the tests share: real servers, real processes, and waiting on conditions."""
