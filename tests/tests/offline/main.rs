//! Tests that run where there is no network but loopback, once on each engine.

mod agent;
mod command;
mod isolation;
mod life;
mod machine;
mod network;
mod overnight;
mod project;
mod remotes;
mod share;
