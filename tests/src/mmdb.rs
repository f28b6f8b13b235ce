//! Writes small databases in the MaxMind DB format.

use ipnet::IpNet;
use serde_json::{Value, json};

/// The reader insists on the widths of the metadata's numbers.
fn encode(key: &str, value: &Value, out: &mut Vec<u8>) {
    let mut head = |kind: u8, size: usize| {
        out.push(if kind < 8 { kind << 5 } else { 0 } | size.min(29) as u8);
        out.extend((kind >= 8).then(|| kind - 7).into_iter().chain(size.checked_sub(29).map(|rest| rest as u8)));
    };
    match value {
        Value::String(text) => {
            head(2, text.len());
            out.extend(text.bytes());
        }
        Value::Number(number) => {
            let (kind, bytes) = match key {
                "build_epoch" => (9, 8),
                _ if key.ends_with("version") || key == "record_size" => (5, 2),
                _ => (6, 4),
            };
            head(kind, bytes);
            out.extend(&number.as_u64().unwrap().to_be_bytes()[8 - bytes..]);
        }
        Value::Object(fields) => {
            head(7, fields.len());
            for (key, value) in fields {
                encode("", &key.as_str().into(), out);
                encode(key, value, out);
            }
        }
        Value::Array(items) => {
            head(11, items.len());
            items.iter().for_each(|item| encode("", item, out));
        }
        _ => panic!("{value} is not needed"),
    }
}

#[derive(Clone, Copy)]
enum Branch {
    Empty,
    Node(usize),
    Data(usize),
}

/// The networks must not overlap.
pub fn write(networks: &[(&str, Value)]) -> Vec<u8> {
    let (mut nodes, mut data) = (vec![[Branch::Empty; 2]], Vec::new());
    for (network, record) in networks {
        let (bits, length) = match network.parse().unwrap() {
            IpNet::V4(network) => (network.addr().to_bits().into(), network.prefix_len() + 96),
            IpNet::V6(network) => (network.addr().to_bits(), network.prefix_len()),
        };
        let (mut node, side) = (0, |depth: u8| (bits >> (127 - depth) & 1) as usize);
        for depth in 0..length - 1 {
            if let Branch::Empty = nodes[node][side(depth)] {
                nodes[node][side(depth)] = Branch::Node(nodes.len());
                nodes.push([Branch::Empty; 2]);
            }
            let Branch::Node(next) = nodes[node][side(depth)] else { panic!("{network} is within another") };
            node = next;
        }
        nodes[node][side(length - 1)] = Branch::Data(data.len());
        encode("", record, &mut data);
    }
    let number = |branch: &Branch| match *branch {
        Branch::Empty => nodes.len(),
        Branch::Node(node) => node,
        Branch::Data(offset) => nodes.len() + 16 + offset,
    };
    let tree = nodes.iter().flatten().flat_map(|branch| (number(branch) as u32).to_be_bytes());
    let mut file = Vec::from_iter(tree.chain([0; 16]).chain(data).chain(*b"\xab\xcd\xefMaxMind.com"));
    let metadata = json!({
        "binary_format_major_version": 2, "binary_format_minor_version": 0, "build_epoch": 1_700_000_000,
        "database_type": "Test", "description": {"en": "Test"}, "ip_version": 6, "languages": ["en"],
        "node_count": nodes.len(), "record_size": 32,
    });
    encode("", &metadata, &mut file);
    file
}
