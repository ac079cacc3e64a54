//! Tests that run where there is no network but loopback, once on each engine.

mod agent;
mod command;
mod environment;
mod isolation;
mod life;
mod machine;
mod mistakes;
mod network;
mod overnight;
mod project;
mod remotes;
mod review;
mod share;
mod ssh;
