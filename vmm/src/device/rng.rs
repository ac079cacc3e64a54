//! The entropy device (virtio 1.2, section 5.4).

use std::io::Write;

use rustix::rand::{GetRandomFlags, getrandom};
use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;

use super::{Description, Device, GuestFault, Progress, Ring};

/// A request may be filled in part. Up to this size, `getrandom` is never cut short.
const MAX_BYTES: usize = 256;

pub struct Rng;

impl Device for Rng {
    fn describe(&self) -> Description {
        Description::new(VIRTIO_ID_RNG, 0, 1, Vec::new())
    }

    fn work(&mut self, rings: &mut [Ring]) -> Result<Progress, GuestFault> {
        rings[0].serve_batch(16, |_, mut reply| {
            let mut bytes = [0; MAX_BYTES];
            let filled = getrandom(&mut bytes, GetRandomFlags::empty()).unwrap_or(0);
            Ok(reply.write(&bytes[..filled])?)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::testing::Driver;

    #[test]
    fn v3_a_huge_request_gets_a_bounded_answer() {
        let (mut driver, ring) = Driver::new();
        driver.offer(&[], &[1 << 20]);
        Rng.work(&mut [ring]).unwrap();
        let bytes = driver.take_used().unwrap();
        assert_eq!(bytes.len(), MAX_BYTES);
        assert!(bytes.iter().any(|&byte| byte != 0));
    }
}
