//! `export`, on traces that the tests record. It runs as root, on the build machine.
