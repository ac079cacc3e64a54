//! What vmrun says to common mistakes. `mistakes.txt` has each command, and the words that it must get.

use vmrun_tests::user::User;

const TRANSCRIPT: &str = include_str!("mistakes.txt");

#[test]
fn each_mistake_gets_its_cause_and_the_next_step() {
    let user = User::with_repository();
    let replay = |command: &str| {
        let said = user.shell(&format!("({command}) 2>&1 || echo \"(exit $?)\""));
        format!("$ {command}\n{}\n", said.replace(user.home.path().to_str().unwrap(), "~"))
    };
    let replayed: String = TRANSCRIPT.lines().filter_map(|line| line.strip_prefix("$ ")).map(replay).collect();
    assert!(replayed == TRANSCRIPT, "if this is better, put it in mistakes.txt:\n{replayed}");
    assert!(user.sandboxes().is_empty());
}
