//! StatsD, services and `top`. It runs as root, on the build machine.
