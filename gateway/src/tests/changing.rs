//! A policy that changes while the gateway runs, and requests that wait for it.

use std::time::Duration;

use super::*;

impl Fixture {
    fn change(&self, change: impl FnOnce(&mut Policy)) {
        let mut policy = Policy::clone(&self.gateway.policy.now());
        change(&mut policy);
        self.gateway.policy.replace(policy);
    }

    fn questions(&self) -> usize {
        self.events().iter().filter(|event| matches!(event.outcome, Outcome::Held(_))).count()
    }
}

#[tokio::test(start_paused = true)]
async fn a_held_request_goes_on_when_it_is_allowed_and_a_place_is_asked_about_once() {
    let fixture = Setup::default().start();
    let started = tokio::time::Instant::now();
    assert!(fixture.ask("new.test", "POST /x", "", "data").await.starts_with("HTTP/1.1 403"));
    assert_eq!((fixture.questions(), started.elapsed()), (0, Duration::ZERO));

    fixture.change(|policy| policy.asking = true);
    let answer = async {
        tokio::time::sleep(Duration::from_secs(10)).await;
        fixture.assert_no_egress();
        fixture.change(|policy| policy.allow.push("new.test".parse().unwrap()));
    };
    let (reply, ()) = tokio::join!(fixture.ask("new.test", "POST /x", "", "data"), answer);
    assert!(reply.starts_with("HTTP/1.1 200") && reply.ends_with("data"), "{reply}");

    for _ in 0..3 {
        assert!(fixture.ask("other.test", "GET /", "", "").await.starts_with("HTTP/1.1 403"));
    }
    assert_eq!((fixture.questions(), started.elapsed().as_secs()), (2, 35));
}

#[tokio::test(start_paused = true)]
async fn n2_r23_silence_ends_nothing_and_a_new_denial_closes_what_it_names() {
    let fixture = Setup { allow: &["a.test"], tunnel: &["a.test:7", "b.test:7"], ..Setup::default() }.start();
    let (mut a, mut b) = (fixture.open("a.test", 7).await, fixture.open("b.test", 7).await);
    let mut websocket = fixture.websocket("a.test").await;
    tokio::time::sleep(Duration::from_secs(660)).await;
    for stream in [&mut a as &mut dyn Stream, &mut b, &mut websocket] {
        stream.write_u8(1).await.unwrap();
        assert_eq!(stream.read_u8().await.unwrap(), 1);
    }

    fixture.change(|policy| policy.deny.push("a.test".parse().unwrap()));
    assert!(a.read_u8().await.is_err() && websocket.read_u8().await.is_err());
    assert!(fixture.ask("a.test", "GET /", "", "").await.contains("the rule `deny a.test` forbids it"));
    b.write_u8(2).await.unwrap();
    assert_eq!(b.read_u8().await.unwrap(), 2);
    let tunnel = fixture.events().into_iter().find(|event| event.port == 7).unwrap();
    assert_eq!((tunnel.outcome, tunnel.sent, tunnel.received), (Outcome::Reached("tunnel a.test:7".into()), 1, 1));
}

#[tokio::test(start_paused = true)]
async fn n9_the_user_gets_few_questions_at_a_time_and_in_all() {
    let (fixture, mut asked) = (Setup::default().start(), 0);
    fixture.change(|policy| policy.asking = true);
    for number in 0..300 {
        let target = crate::Target { host: format!("h{number}.test").parse().unwrap(), port: 443 };
        let _ = tokio::time::timeout(Duration::ZERO, fixture.gateway.policy.hold(&target, || asked += 1)).await;
        assert!(number != 9 || asked == 4);
        tokio::time::sleep(Duration::from_secs(if number < 9 { 0 } else { 26 })).await;
    }
    assert_eq!(asked, 200);
}
