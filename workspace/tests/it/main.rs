//! The whole way in and back, with the guest's scripts run in a temporary folder in place of a machine.

mod going_in;
mod hostile;
mod merging;
mod returning;
mod world;
