use std::fs;
use std::os::unix::fs::PermissionsExt;

use shardgate_config_store::backup;
use shardgate_config_store::catalog::{Catalog, Role};

use crate::support::{Group, assert_refused, mark, marks, soon};

#[tokio::test]
async fn a_backup_founds_a_new_group_and_old_members_must_join_again() {
    let mut group = Group::start(3).await;
    let (member, _questions) = group.join(Role::Proxy).await;
    member.propose(mark(1)).await.unwrap();
    let (saved, file) = (group.client().read().await.unwrap(), group.dir(4));
    backup::write(&file, &saved).unwrap();
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
    member.propose(mark(2)).await.unwrap();

    assert_refused(backup::salvage(&group.dir(0)), "in use by another running process");
    assert_refused(backup::restore(&saved, &group.dir(1)), "is not empty");
    for node in 0..3 {
        group.wipe(node).await;
    }
    backup::restore(&backup::read(&file).unwrap(), &group.dir(1)).unwrap();
    group.start_all().await;
    assert_eq!(group.client().read().await.unwrap(), saved);
    soon(member.removed()).await;
    assert_eq!(marks(&member.catalog()), [1, 2]);

    let (newcomer, _questions) = group.join(Role::Proxy).await;
    newcomer.propose(mark(3)).await.unwrap();
    group.stop_all().await;
    group.start_all().await;
    assert_eq!(marks(&group.client().read().await.unwrap()), [1, 3]);
}

#[tokio::test]
async fn a_backup_never_overwrites_a_living_group() {
    let mut group = Group::start(3).await;
    let saved = group.client().read().await.unwrap();
    group.client().propose(mark(1)).await.unwrap();
    group.settles_on(&[0, 1, 2]).await;
    group.wipe(0).await;
    backup::restore(&saved, &group.dir(0)).unwrap();
    group.start_node(0).await;
    assert!(soon(group.node(0).failed()).await.message.contains("already part of a group"));
    assert_eq!(marks(&group.client().read().await.unwrap()), [1]);
}

#[test]
fn other_files_are_neither_read_nor_replaced() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("notes");
    fs::write(&path, "precious").unwrap();
    assert_refused(backup::read(&path), "not a Shardgate backup");
    assert_refused(backup::write(&path, &Catalog::default()), "left alone");
    assert_refused(backup::salvage(dir.path()), "not the directory of a config node");
    assert_eq!(fs::read_to_string(&path).unwrap(), "precious");
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
}
