//! What a JWT is verified with.

use std::{
    fmt,
    path::{Path, PathBuf},
};

use jsonwebtoken::{Algorithm::*, DecodingKey, Validation};
use rustls_pki_types::pem::{PemObject, SectionKind};
use spki::{
    ObjectIdentifier, SubjectPublicKeyInfoRef,
    der::{Decode, asn1::SequenceRef},
};

use crate::config::values::read_text;

/// RFC 7518, section 3.2.
const MIN_SECRET_BYTES: usize = 32;

// jsonwebtoken can tell these apart too, but only with eight more crates to build.
const RSA: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.113549.1.1.1");
const EC: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.10045.2.1");
const ED25519: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.101.112");

pub struct Verifier {
    file: PathBuf,
    pub key: DecodingKey,
    pub validation: Validation,
}

/// A rotated secret does not count as changing the rule.
impl PartialEq for Verifier {
    fn eq(&self, other: &Self) -> bool {
        self.file == other.file
    }
}

impl fmt::Debug for Verifier {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.file.fmt(f)
    }
}

type Keyed = (DecodingKey, Vec<jsonwebtoken::Algorithm>);

impl Verifier {
    /// `files` are the secret and the public key, of which one must be given.
    pub(super) fn read(files: [Option<PathBuf>; 2], warnings: &mut Vec<String>) -> Result<Self, String> {
        let ((key, algorithms), file) = match files {
            [Some(file), None] => (secret(&file, warnings)?, file),
            [None, Some(file)] => (public_key(&file)?, file),
            [None, None] => return Err("anyone can forge a claim: add jwt_secret_file or jwt_public_key_file".into()),
            [Some(_), Some(_)] => return Err("it has both jwt_secret_file and jwt_public_key_file: keep one".into()),
        };
        // Whether a token grants access is the application's question. Ours is only whose it is.
        let mut validation = Validation::default();
        (validation.algorithms, validation.validate_aud) = (algorithms, false);
        validation.required_spec_claims.clear();
        Ok(Self { file, key, validation })
    }
}

fn secret(file: &Path, warnings: &mut Vec<String>) -> Result<Keyed, String> {
    let text = read_text(file, 1)?.replace("\r\n", "\n");
    let secret = text.trim();
    let is_quoted = |quote| secret.len() > 1 && secret.starts_with(quote) && secret.ends_with(quote);
    let fault = if secret.is_empty() {
        "is empty: put the secret that signs the tokens in it"
    } else if secret.contains("-----BEGIN") {
        "holds a PEM key, not a shared secret: give the public key as jwt_public_key_file"
    } else if secret.contains(['\u{fffd}', '\0']) {
        "is not UTF-8 text: the secret is the file's text"
    } else if is_quoted('"') || is_quoted('\'') {
        "has quotes around the secret, which would be part of it: remove them"
    } else {
        if secret.len() < MIN_SECRET_BYTES {
            warnings.push(format!("the secret in {} is shorter than {MIN_SECRET_BYTES} bytes", file.display()));
        }
        if secret.contains('\n') {
            warnings.push(format!("{} has several lines, and all of them are the secret", file.display()));
        }
        return Ok((DecodingKey::from_secret(secret.as_bytes()), vec![HS256, HS384, HS512]));
    };
    Err(format!("{} {fault}", file.display()))
}

fn public_key(file: &Path) -> Result<Keyed, String> {
    let text = read_text(file, 1)?;
    // The parser does not know the older label, whose body is the key with nothing around it.
    let (is_bare, relabelled) = (text.contains("BEGIN RSA PUBLIC KEY"), text.replace("RSA PUBLIC KEY", "PUBLIC KEY"));
    let lines = relabelled.lines().map(str::trim).collect::<Vec<_>>().join("\n");
    let key = match <(SectionKind, Vec<u8>)>::from_pem_slice(lines.as_bytes()) {
        Ok((SectionKind::PublicKey, der)) if is_bare => keyed(RSA, &der),
        Ok((SectionKind::PublicKey, der)) => SubjectPublicKeyInfoRef::from_der(&der)
            .ok()
            .and_then(|info| keyed(info.algorithm.oid, info.subject_public_key.as_bytes()?)),
        _ => None,
    };
    key.filter(|_| !text.contains("PRIVATE KEY-----")).ok_or(format!(
        "{} is not an RSA, EC or Ed25519 public key in PEM: `openssl pkey -pubout` makes one from a private key",
        file.display()
    ))
}

fn keyed(algorithm: ObjectIdentifier, key: &[u8]) -> Option<Keyed> {
    match algorithm {
        RSA if <&SequenceRef>::from_der(key).is_ok() => {
            Some((DecodingKey::from_rsa_der(key), vec![RS256, RS384, RS512, PS256, PS384, PS512]))
        }
        EC => Some((DecodingKey::from_ec_der(key), vec![ES256, ES384])),
        ED25519 => Some((DecodingKey::from_ed_der(key), vec![EdDSA])),
        _ => None,
    }
}
