"""The ``stabilizer`` command. ``app`` joins its commands, which load their heavy imports only when run."""
