//! What must hold of the handshake for any bytes. Property tests and the fuzzer share it.

use super::{Answer, Challenge, Gate, Keyring, Proof, Purpose, Token, Verdict, greeting};

const CHALLENGE: Challenge = Challenge {
    salt: [1; 16],
    nonce: [2; 16],
};
/// A challenge and a proof, each behind its length.
const MOST_SENT: usize = 60 + 57;

fn token(name: &str) -> Token {
    Token::new(name).expect("the name is not blank")
}

fn proof_by(name: &str, challenge: &Challenge) -> Proof {
    Proof::new(&token(name), challenge, Purpose::Connect, [3; 16])
}

/// Gives the verdict and all that was sent.
fn run(mut gate: Gate, input: &[u8], piece_len: usize) -> (Option<Verdict<&'static str>>, Vec<u8>) {
    let (mut keyring, mut sent, mut read) = (Keyring::new(CHALLENGE.salt), Vec::new(), 0);
    keyring.replace(["left", "right"].map(|name| (token(name), name)));
    while read < input.len() {
        let unfilled = gate.unfilled();
        let len = unfilled.len().min(piece_len).min(input.len() - read);
        assert!(len > 0);
        unfilled[..len].copy_from_slice(&input[read..read + len]);
        read += len;
        if let Some(verdict) = gate.advance(len, &keyring, &mut sent) {
            // No request of a client that is served may be lost.
            assert!(input.starts_with(gate.requests()));
            assert!(!sent.is_empty() || gate.requests().len() == read);
            return (Some(verdict), sent);
        }
    }
    (None, sent)
}

/// Only a right proof gets in, the server sends little, and where the bytes are split makes no difference. The
/// bytes are tried alone, after a greeting, and as the damage to a right handshake.
pub fn check(bytes: &[u8]) {
    let (greeting, proof) = (greeting(true).0, proof_by("left", &CHALLENGE));
    let right = [greeting.clone(), proof.to_bytes()].concat();
    let damage = bytes.iter().chain(std::iter::repeat(&0));
    let damaged = Vec::from_iter(right.iter().zip(damage).map(|(byte, damage)| byte ^ damage));
    for input in [bytes, &[&greeting, bytes].concat(), &damaged] {
        for needs_token in [true, false] {
            let gate = || match needs_token {
                true => Gate::new(CHALLENGE.nonce),
                false => Gate::for_admitted(CHALLENGE.nonce, true),
            };
            let (verdict, sent) = run(gate(), input, usize::MAX);
            match &verdict {
                Some(Verdict::Proved(name, _)) => {
                    assert!(*name == "left" && input.starts_with(&right))
                }
                Some(Verdict::Admitted) => assert!(!needs_token && !input.starts_with(&right)),
                Some(_) => assert!(needs_token && !input.starts_with(&right)),
                None => assert!(input.len() < right.len()),
            }
            assert!(sent.len() <= MOST_SENT);
            for piece_len in [1, 13] {
                assert_eq!(
                    run(gate(), input, piece_len),
                    (verdict.clone(), sent.clone())
                );
            }
        }
    }
    // The client's side: nothing that the server did not sign passes for its proof.
    if let Some(answer) = Answer::parse(bytes) {
        assert!(!proof.is_returned(&answer, &token("left"), &CHALLENGE));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict_on(proof: &Proof) -> (Option<Verdict<&'static str>>, Vec<u8>) {
        let input = [greeting(true).0, proof.to_bytes()].concat();
        run(Gate::new(CHALLENGE.nonce), &input, usize::MAX)
    }

    #[test]
    fn each_side_proves_the_token_to_the_other() {
        for (name, other) in [("left", "right"), ("right", "left")] {
            let proof = proof_by(name, &CHALLENGE);
            let (verdict, sent) = verdict_on(&proof);
            assert_eq!(verdict, Some(Verdict::Proved(name, Purpose::Connect)));
            assert_eq!(
                Answer::parse(&sent[8..60]),
                Some(Answer::Challenge(CHALLENGE))
            );
            let answer = Answer::parse(&sent[68..]).unwrap();
            assert!(proof.is_returned(&answer, &token(name), &CHALLENGE));
            assert!(!proof.is_returned(&answer, &token(other), &CHALLENGE));
            // A server without the token cannot send the client's signature back.
            let reflected = Answer::Proved(*proof.to_bytes().last_chunk().unwrap());
            assert!(!proof.is_returned(&reflected, &token(name), &CHALLENGE));
        }
    }

    #[test]
    fn a_proof_is_good_for_one_challenge_and_one_token() {
        let nonce = [9; 16];
        let replayed = proof_by("left", &Challenge { nonce, ..CHALLENGE });
        let mut borrowed = proof_by("right", &CHALLENGE);
        borrowed.id = proof_by("left", &CHALLENGE).id;
        for proof in [replayed, borrowed, proof_by("unknown", &CHALLENGE)] {
            assert_eq!(verdict_on(&proof).0, Some(Verdict::WrongToken));
        }
    }

    #[test]
    fn every_bit_of_a_handshake_counts() {
        check(&[]);
        check(&greeting(false).0);
        for place in 0..greeting(true).0.len() + Proof::LEN {
            check(&[vec![0; place], vec![1 << (place % 8)]].concat());
        }
    }
}
