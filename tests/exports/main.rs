//! `tracer export`, with each format read back by a program that is not ours. It needs root, to record.

mod databases;
mod files;
mod fleets;
mod partial;
mod readers;
mod shop;
mod text;
mod tls;
mod values;
mod viewers;
