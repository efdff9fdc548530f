use std::{fmt, str::FromStr};

use crate::{Digest, random_hex};

const PREFIX: &str = "sks1";

/// A join token: `sks1.<secret>.<SHA-256 of the hub's CA>`.
///
/// It has no `Display`, so that it cannot slip into a log line.
#[derive(Clone, PartialEq, Eq)]
pub struct Token {
    secret: String,
    ca_pin: Digest,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "the token is malformed or cut short; copy the whole word that `spokesync token create` printed \
     (it starts with `{PREFIX}.`)"
)]
pub struct InvalidToken;

impl Token {
    pub fn generate(ca_pin: Digest) -> Self {
        Self { secret: random_hex(), ca_pin }
    }

    pub fn ca_pin(&self) -> Digest {
        self.ca_pin
    }

    /// The hash of the token's secret. Neither the hub nor an agent that has used the token stores any more of it.
    pub fn hash(&self) -> Digest {
        Digest::of(&self.secret)
    }

    pub fn reveal(&self) -> String {
        format!("{PREFIX}.{}.{}", self.secret, self.ca_pin)
    }
}

impl FromStr for Token {
    type Err = InvalidToken;

    /// Ignores what editors and shells put around a word: white space and a byte-order mark.
    fn from_str(text: &str) -> Result<Self, InvalidToken> {
        let word = text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
        match word.split('.').collect::<Vec<_>>()[..] {
            [PREFIX, secret, pin] if secret.len() == 32 => {
                Ok(Self { secret: secret.into(), ca_pin: pin.parse().map_err(|_| InvalidToken)? })
            }
            _ => Err(InvalidToken),
        }
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(..)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_survives_being_saved_to_a_file_but_not_being_cut() {
        let token = Token::generate(Digest::of("ca"));
        let word = token.reveal();
        for saved in [word.clone(), format!("{word}\n"), format!("\u{feff} {word}\r\n\r\n")] {
            assert_eq!(saved.parse::<Token>().unwrap(), token);
        }
        for length in 0..word.len() {
            assert!(word[..length].parse::<Token>().is_err());
        }
    }
}
