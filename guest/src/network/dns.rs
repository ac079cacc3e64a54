//! A name server that asks nobody. Each name gets an address of its own, by which the bridge knows it again.

use std::collections::HashMap;
use std::net::{Ipv4Addr, UdpSocket};
use std::sync::{Mutex, PoisonError};

use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};

/// These addresses never leave the guest. They look public, because some agents refuse to fetch from a name with a
/// reserved address, and they lie in a block that serves nothing on the internet.
const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(28, 0, 0, 1);
/// Past this many names, the oldest gives up its address.
const CAPACITY: u32 = 65_000;
const TTL_SECONDS: u32 = 600;

#[derive(Default)]
pub struct Names {
    by_name: HashMap<String, Ipv4Addr>,
    by_address: HashMap<Ipv4Addr, String>,
    next: u32,
}

impl Names {
    fn address(&mut self, name: String) -> Ipv4Addr {
        if let Some(&address) = self.by_name.get(&name) {
            return address;
        }
        let address = Ipv4Addr::from_bits(FIRST_ADDRESS.to_bits() + self.next);
        self.next = (self.next + 1) % CAPACITY;
        if let Some(oldest) = self.by_address.insert(address, name.clone()) {
            self.by_name.remove(&oldest);
        }
        self.by_name.insert(name, address);
        address
    }

    /// The name that was looked up, or the address itself if it is not one of ours.
    pub fn host(&self, address: Ipv4Addr) -> String {
        self.by_address.get(&address).cloned().unwrap_or_else(|| address.to_string())
    }

    fn answer(&mut self, query: &[u8]) -> Option<Vec<u8>> {
        let question = Packet::parse(query).ok().filter(|query| !query.has_flags(PacketFlag::RESPONSE))?;
        let mut reply = Packet::new_reply(question.id());
        reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        let question = question.questions.into_iter().next()?;
        let name = question.qname.to_string().to_ascii_lowercase();
        // Other types get an empty answer, so clients settle on IPv4.
        if question.qtype == QTYPE::TYPE(TYPE::A) {
            let is_local = name == "localhost" || name.ends_with(".localhost");
            let address = if is_local { Ipv4Addr::LOCALHOST } else { self.address(name) };
            let data = RData::A(address.into());
            reply.answers.push(ResourceRecord::new(question.qname.clone(), CLASS::IN, TTL_SECONDS, data));
        } else if question.qtype == QTYPE::TYPE(TYPE::PTR) {
            *reply.rcode_mut() = RCODE::NameError;
        }
        reply.questions.push(question);
        reply.build_bytes_vec_compressed().ok()
    }
}

pub fn serve(socket: &UdpSocket, names: &Mutex<Names>) {
    let mut query = [0; 1500];
    loop {
        if let Ok((length, client)) = socket.recv_from(&mut query)
            && let Some(reply) = names.lock().unwrap_or_else(PoisonError::into_inner).answer(&query[..length])
        {
            let _ = socket.send_to(&reply, client);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use simple_dns::{Name, Question};

    use super::*;

    fn query(name: &str, kind: TYPE) -> Vec<u8> {
        let mut query = Packet::new_query(7);
        query.questions.push(Question::new(Name::new_unchecked(name), kind.into(), CLASS::IN.into(), false));
        query.build_bytes_vec().unwrap()
    }

    fn look_up(names: &mut Names, name: &str, kind: TYPE) -> Option<Ipv4Addr> {
        let reply = names.answer(&query(name, kind)).unwrap();
        match &Packet::parse(&reply).unwrap().answers.first()?.rdata {
            RData::A(record) => Some(record.address.into()),
            other => panic!("unexpected record {other:?}"),
        }
    }

    #[test]
    fn a_name_keeps_its_address_and_is_found_by_it() {
        let mut names = Names::default();
        let address = look_up(&mut names, "API.test", TYPE::A).unwrap();
        assert_ne!(look_up(&mut names, "other.test", TYPE::A), Some(address));
        assert_eq!(look_up(&mut names, "api.test", TYPE::A), Some(address));
        assert_eq!(look_up(&mut names, "api.test", TYPE::AAAA), None);
        assert_eq!(look_up(&mut names, "app.localhost", TYPE::A), Some(Ipv4Addr::LOCALHOST));
        assert_eq!(names.host(address), "api.test");
        assert_eq!(names.host(Ipv4Addr::new(192, 0, 2, 9)), "192.0.2.9");
    }

    #[test]
    fn the_table_stops_growing() {
        let mut names = Names::default();
        for number in 0..CAPACITY + 10 {
            names.address(format!("{number}.test"));
        }
        assert_eq!((names.by_name.len(), names.host(FIRST_ADDRESS)), (CAPACITY as usize, format!("{CAPACITY}.test")));
    }

    proptest! {
        #[test]
        fn a_damaged_query_gets_a_reply_with_its_id_or_none(changes in prop::collection::vec((2..26usize, any::<u8>()), 0..4)) {
            let mut bytes = query("api.test", TYPE::A);
            changes.into_iter().for_each(|(index, byte)| bytes[index] = byte);
            if let Some(reply) = Names::default().answer(&bytes) {
                prop_assert_eq!(&reply[..2], &bytes[..2]);
            }
        }
    }
}
