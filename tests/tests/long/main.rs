//! The tests of `scripts/test --long`. Those that are marked as ignored run last, with no network but loopback.

mod agents;
mod clients;
mod faults;
mod files;
