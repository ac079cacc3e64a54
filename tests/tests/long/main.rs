//! The tests of `scripts/test --long`. Those that are marked as ignored run last, with no network but loopback.

mod agents;
mod clients;
mod environments;
mod faults;
mod files;
mod readme;
