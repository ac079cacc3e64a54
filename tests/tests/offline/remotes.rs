//! The project's remotes, on git's own server, with a login that stays on the host.

use vmrun_tests::forge::{self, PASSWORD};
use vmrun_tests::user::User;

#[test]
fn a_sandbox_fetches_private_remotes_and_pushes_only_its_own_branch_signed() {
    let mut user = User::with_repository();
    let forge = forge::start("localhost", user.home.path().join("forge"), true);
    let roots = user.write("roots.pem", &vmrun_tests::mock::authority_pem());
    user.set("GIT_SSL_CAINFO", roots.to_str().unwrap());
    let port = forge.port;
    user.shell(&format!(
        "git config credential.helper '!f() {{ echo username=me; echo password={PASSWORD}; }}; f'
         git config core.sshCommand 'f() {{ cd ~/forge && eval \"$2\"; }}; f'; git config ssh.variant simple
         ssh-keygen -qt ed25519 -N '' -f ~/key; echo \"test@example.test $(cat ~/key.pub)\" > ~/signers
         git config gpg.format ssh; git config user.signingKey ~/key; git config gpg.ssh.allowedSignersFile ~/signers
         git clone -q . ~/other; git -C ~/other commit -qm newer --allow-empty; git -C ~/other tag -am tag v2
         git clone -q --bare ~/other ~/forge/app.git; git clone -q --bare ~/other ~/forge/second.git
         git -C ~/forge/app.git branch doomed
         git remote add origin https://localhost:{port}/app.git; git remote add second git@forge.test:second.git
         echo private > draft.txt"
    ));
    let started = user.vmrun(&["shell", "-d", "--name", "git", "--allow-push", "--sign"]);
    started.says(0, "git's login for fetching origin, second and pushing one branch to origin");

    let script = format!(
        r#"push() {{ git push "$@" 2>&1 | grep -oE 'vmrun: .*|new branch' | cut -c-48 || true; }}
        git pull -q --ff-only origin main; git fetch -q second; git log -1 --format=%s second/main; git tag
        git remote get-url origin
        git ls-remote https://localhost:{port}/second.git 2>/dev/null || echo unreachable
        git commit -qm one --allow-empty
        push origin HEAD:main; push origin :doomed; push origin +HEAD:refs/heads/vmrun/git; push second HEAD:refs/heads/vmrun/git
        push origin HEAD:refs/heads/vmrun/git
        git commit -qm two --allow-empty; push origin HEAD:refs/heads/vmrun/git
        git commit -qm rewritten --allow-empty --amend; push origin HEAD:refs/heads/vmrun/git
        git reset -q --hard HEAD@{{1}}; git add draft.txt; git commit -qm three; push origin HEAD:refs/heads/vmrun/git"#
    );
    let expected = [
        "newer\nv2",
        &format!("https://localhost:{port}/app.git\nunreachable"),
        "vmrun: only this sandbox's branch may be pushed:",
        "vmrun: a sandbox never deletes a remote's ref)",
        "vmrun: a sandbox never pushes by force)",
        "vmrun: that is not the remote that the project p",
        "new branch\nnew branch",
        "vmrun: it is not a fast-forward",
        "vmrun: it holds \"draft.txt\", which the user had",
    ];
    let said = user.exec("git", &script).ok();
    assert!(said.lines().zip(expected.join("\n").lines()).all(|(line, start)| line.starts_with(start)), "{said}");
    assert_eq!(said.lines().count(), 12, "{said}");
    let refs = |name: &str| {
        user.shell(&format!("git -C ~/forge/{name}.git for-each-ref --format='%(refname:short) %(subject)' refs/heads"))
    };
    assert_eq!([refs("app"), refs("second")], ["doomed newer\nmain newer\nvmrun/git two", "main newer"]);

    user.vmrun(&["stop"]).ok();
    assert_eq!(user.shell("git log --format='%s %G?' vmrun/git"), "three G\ntwo G\none G\nnewer N\nfirst N");
    user.vmrun(&["push"]).says(125, "draft.txt");
    user.vmrun(&["push", "--with-untracked"]).says(0, "pushed vmrun/git to origin");
    assert!(refs("app").ends_with("vmrun/git three"));
    assert!(user.vmrun(&["report"]).ok().contains("refused git-push"));
    assert_eq!(
        vmrun_tests::processes::file_holds(&user.sandboxes()[0].join("disk"), [PASSWORD, "vcs = vmrun"]),
        [false, true]
    );

    let script = "git fetch -q origin && echo fetched; git push origin HEAD:refs/heads/vmrun/git 2>&1 | grep -o 'needs --allow-push' || true";
    assert_eq!(user.inside(&["--name", "git", "--allow-push=false"], script).ok(), "fetched\nneeds --allow-push");
    let requests = forge.requests().len();
    assert_eq!(user.inside(&["--hide", "draft.txt"], script).ok(), "");
    assert_eq!(forge.requests().len(), requests);
}
