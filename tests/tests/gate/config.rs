//! The gate's config and the files that it names, as people write them.

use jsonwebtoken::{Algorithm, EncodingKey, Header};
use ratelimit_tests::{Outcome, Sandbox, run, sh};
use serde_json::json;

use crate::{http::check, start};

fn validate(sandbox: &Sandbox, config: &str) -> Outcome {
    run(&format!("check --config {}", sandbox.write("config.toml", config)))
}

fn rule(keys: &str) -> String {
    format!("[[gate.rule]]\nname = 'a'\nrate = '10/h'\n{}\n", keys.replace("; ", "\n"))
}

pub fn bearer(algorithm: Algorithm, key: &EncodingKey, user: &str) -> String {
    format!(
        "Authorization: Bearer {}",
        jsonwebtoken::encode(&Header::new(algorithm), &json!({ "sub": user }), key).unwrap()
    )
}

fn limit_for(header: &str) -> Option<String> {
    check("192.0.2.1", "GET /", &[header]).header("x-ratelimit-limit").map(String::from)
}

#[test]
fn a_wrong_rule_names_its_place_and_the_fix_and_no_secret() {
    let sandbox = Sandbox::enter();
    for (name, text) in
        [("blank", "\n"), ("pem", "-----BEGIN PUBLIC KEY-----"), ("quoted", "'hush'"), ("two", "a\nhush,b")]
    {
        sandbox.write(name, text);
    }
    for (keys, words) in [
        ("method = 'POST'", "\"methods\""),
        ("methods = 'GET, POST'", "write a list"),
        ("methods = []", "leave it out"),
        ("path = 'api'", "start with /"),
        ("path = '/api/*'", "plain prefix"),
        ("path = '/a?b'", "query"),
        ("key = 'hush'", "header:NAME"),
        ("key = 'header:X Key'", "name of a header"),
        ("key = 'jwt:sub'", "jwt_secret_file"),
        ("key = 'jwt:sub'; jwt_secret_file = 'missing'", "cannot read"),
        ("key = 'jwt:sub'; jwt_secret_file = 'blank'", "is empty"),
        ("key = 'jwt:sub'; jwt_secret_file = 'quoted'", "quotes"),
        ("key = 'jwt:sub'; jwt_secret_file = 'pem'", "jwt_public_key_file"),
        ("key = 'jwt:sub'; jwt_public_key_file = 'pem'", "public key in PEM"),
        ("cost = 11", "can never fit"),
        ("cost = 5; tiers = [{ keys = '::1', rate = '4/h' }]", "tier 1: a cost of 5 can never fit"),
        ("tiers = [{ keys = 'hush', rate = '4/h' }]", "addresses or prefixes"),
        ("key = 'app'; tiers = ['hush']", "invalid type"),
        ("key = 'app'; tiers = [{ rate = '1/s', keys = [\n'hush' 'hush'\n] }]", "line 6"),
        ("key = 'app'; tiers = [{ keys_file = 'two', rate = '4/h' }]", "two, line 2"),
        ("key = 'app'; tiers = [{ keys = 'a', rate = '200k/h' }]; algorithm = 'sliding-log'", "at most 100000"),
        ("max_delay = '1s'", "over = \"delay\""),
        ("over = 'delay'; max_delay = '2m'", "at most 1m"),
        ("key = 'app'; ban = { after = 1, for = '1s', xdp = true }", "key = \"ip\""),
        ("key = 'global'; ban = { after = 1, for = '1s' }", "nobody to ban"),
        ("[[gate.rule]]; name = 'a'; rate = '1/s'", "same name"),
    ] {
        let outcome = validate(&sandbox, &rule(keys));
        assert!(!outcome.stderr.contains("hush"), "{outcome:?}");
        outcome.fails(2, &["config.toml, line", words]);
    }
    validate(&sandbox, "[gate.rule]\nname = 'a'").fails(2, &["[[gate.rule]]"]);
}

#[test]
fn check_warns_of_trusting_everyone_and_of_limiting_a_proxys_packets() {
    let sandbox = Sandbox::enter();
    let warnings = |top: &str| validate(&sandbox, &format!("{top}\n{}", rule(""))).stderr;
    assert!(warnings("gate.trusted_proxies = '0.0.0.0/0'").contains("any client can name"));
    let limited = "rate = '9/s'\ngate.trusted_proxies = ['127.0.0.1', '192.0.2.0/24']";
    assert!(warnings(limited).contains("trusted proxies such as 192.0.2.0/24"));
    assert_eq!(warnings(&format!("allow = '192.0.2.0/24'\n{limited}")), "");
}

#[test]
fn keys_and_secrets_mean_the_same_however_their_files_were_saved() {
    let sandbox = Sandbox::enter();
    let utf16 = |text: &str| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    sandbox.write("plain", "# premium\nk1\n\n  k2\t# acme\n\"k3\",\rk#4;;");
    sandbox.write("windows", utf16("k5\r\nk6\u{a0}\r\n"));
    sandbox.write("secret", utf16("s3cret \r\n"));
    let by_key = rule("key = 'header:K'; tiers = [{ keys_file = ['plain', 'windows'], rate = '99/h' }]");
    let by_user = rule("key = 'JWT: sub'; jwt_secret_file = 'secret'").replace("'a'", "'b'");
    let _daemon = start(&sandbox, &(by_key + &by_user));
    for key in ["k1", "k2", "k3", "k#4", "k5", "k6"] {
        assert_eq!(limit_for(&format!("K: {key}")).unwrap(), "99", "{key}");
    }
    assert_eq!(limit_for("K: acme").unwrap(), "10");
    assert_eq!(limit_for(&bearer(Algorithm::HS512, &EncodingKey::from_secret(b"s3cret"), "u")).unwrap(), "10");
}

#[test]
fn a_public_key_verifies_tokens_and_is_no_shared_secret() {
    let sandbox = Sandbox::enter();
    let (private, public) = (sandbox.path("private"), sandbox.path("public"));
    let (der, pkcs8) = (sandbox.path("der"), "pkcs8 -topk8 -nocrypt");
    type Reader = fn(&[u8]) -> EncodingKey;
    for (kind, export, convert, algorithm, read) in [
        ("RSA", "pkey -pubout", "rsa -traditional", Algorithm::RS256, EncodingKey::from_rsa_der as Reader),
        ("RSA", "rsa -RSAPublicKey_out", "rsa -traditional", Algorithm::PS256, EncodingKey::from_rsa_der),
        ("EC -pkeyopt ec_paramgen_curve:P-256", "pkey -pubout", pkcs8, Algorithm::ES256, EncodingKey::from_ec_der),
        ("ED25519", "pkey -pubout", pkcs8, Algorithm::EdDSA, EncodingKey::from_ed_der),
    ] {
        sh(&format!("openssl genpkey -algorithm {kind} | tee {private:?} | openssl {export} -out {public:?}"));
        sh(&format!("openssl {convert} -in {private:?} -outform DER -out {der:?}"));
        validate(&sandbox, &rule("key = 'jwt:sub'; jwt_public_key_file = 'private'")).fails(2, &["-pubout"]);
        let _daemon = start(&sandbox, &rule("key = 'jwt:sub'; jwt_public_key_file = 'public'"));
        let [private, public] = [&der, &public].map(|path| std::fs::read(path).unwrap());
        assert!(limit_for(&bearer(algorithm, &read(&private), "u")).is_some(), "{kind}");
        assert!(limit_for(&bearer(Algorithm::HS256, &EncodingKey::from_secret(&public), "u")).is_none(), "{kind}");
    }
}

#[test]
fn a_key_that_can_verify_no_token_fails_check_and_the_daemon_warns() {
    let sandbox = Sandbox::enter();
    let config = rule("key = 'jwt:sub'; jwt_public_key_file = 'public'");
    let make = |kind: &str, form: &str| {
        sh(&format!(
            "openssl genpkey -algorithm {kind} | openssl pkey -pubout {form} -out {:?}",
            sandbox.path("public")
        ))
    };
    let curve = |name| format!("EC -pkeyopt ec_paramgen_curve:{name}");
    for (kind, form, words) in [
        (curve("P-521"), "", "other than P-256"),
        (curve("secp256k1"), "", "other than P-256"),
        (curve("brainpoolP256r1"), "", "other than P-256"),
        (curve("P-256"), "-ec_conv_form compressed", "compressed"),
        (curve("secp256k1"), "-ec_param_enc explicit", "name its curve"),
        ("RSA -pkeyopt rsa_keygen_bits:1024".into(), "", "1024 bits"),
        ("RSA -pkeyopt rsa_keygen_pubexp:0x400000001".into(), "", "exponent"),
    ] {
        make(&kind, form);
        validate(&sandbox, &config).fails(2, &["limits nothing", "public", words]);
        let daemon = start(&sandbox, &config);
        daemon.process.await_log(words);
        assert!(daemon.run("reload").stderr.contains(words));
    }
    make(&curve("P-384"), "");
    validate(&sandbox, &config).ok();
}

#[test]
fn tokens_that_fail_are_counted_and_the_first_is_logged() {
    let sandbox = Sandbox::enter();
    sandbox.write("secret", "rotated");
    let config = format!("metrics = '127.0.0.1:9715'\n{}", rule("key = 'jwt:sub'; jwt_secret_file = 'secret'"));
    let daemon = start(&sandbox, &config);
    let stale = bearer(Algorithm::HS256, &EncodingKey::from_secret(b"old"), "u");
    assert_eq!([&stale, &stale, "Authorization: Bearer x", "X: y"].map(limit_for), [None, None, None, None]);
    assert!(daemon.run("status").ok().contains("invalid tokens, not limited: 1 malformed, 2 signature"));
    let metrics = ratelimit_tests::http_get("127.0.0.1:9715", "/metrics");
    assert!(metrics.contains(r#"ratelimit_gate_invalid_tokens_total{rule="a",reason="signature"} 2"#), "{metrics}");
    assert_eq!(daemon.process.log().matches("could not verify a token").count(), 1);
}
