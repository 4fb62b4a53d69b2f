//! Recording from a program that embeds the library.
