//! Every sealed layer is deleted by either the daemon or the server, whichever replies get lost.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use super::*;
use crate::options::DaemonDir;
use crate::protocol::{Request, encode};

/// Opens two empty disks, writes to both, and cuts them.
async fn cut_two_disks(node: &Node) -> Client {
    let (client, empty) = (node.connect().await, StackRecord { layers: Vec::new(), size: SIZE });
    for slot in 0..2 {
        let disk = client.open_disk("a", slot, &empty, false).await.unwrap();
        open_rw(&disk).write_all_at(&[2], 0).unwrap();
    }
    client.cut("a").await.unwrap();
    assert_eq!(entries(node.layers.dir()), 0);
    client
}

/// Asks for a seal, and gives up on it when `bytes` of the reply have been read.
fn abandon_a_seal(node: &Node, bytes: usize) {
    let home = DaemonDir::open(&node.options.dir).unwrap();
    let mut stream = UnixStream::connect(home.socket()).unwrap();
    stream.write_all(&encode(&Request::Seal { holder: "a".into() }).unwrap()).unwrap();
    BufReader::with_capacity(bytes, stream).fill_buf().unwrap();
    assert_eq!(entries(node.layers.dir()), 2);
}

#[tokio::test]
async fn the_layers_of_an_abandoned_seal_go_with_their_holder() {
    let node = Node::new(Frontend::Fuse);
    for bytes_read in [1, 4096] {
        let client = cut_two_disks(&node).await;
        abandon_a_seal(&node, bytes_read);
        client.release("a").await.unwrap();
        assert_eq!(entries(node.layers.dir()), 0);
    }
}

#[tokio::test]
async fn listing_the_holders_hands_no_layer_over() {
    let node = Node::new(Frontend::Fuse);
    let client = cut_two_disks(&node).await;
    abandon_a_seal(&node, 1);
    assert_eq!(client.holders().await.unwrap()[0].disks[0].1.layers.len(), 1);
    client.release("a").await.unwrap();
    assert_eq!(entries(node.layers.dir()), 0);
}

#[tokio::test]
async fn the_next_seal_hands_over_the_layers_of_an_abandoned_one() {
    let node = Node::new(Frontend::Fuse);
    let client = cut_two_disks(&node).await;
    abandon_a_seal(&node, 1);
    let sealed = client.seal("a").await.unwrap();
    abandon_a_seal(&node, 1);
    client.release("a").await.unwrap();
    assert_eq!(sealed.len(), 2);
    for (_, stack) in sealed {
        assert_eq!(node.content(&stack)[0], 2);
    }
}
