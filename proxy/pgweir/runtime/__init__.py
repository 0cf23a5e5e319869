"""A running instance: its processes' servers, reload, shutdown, periodic work, logging and systemd."""
