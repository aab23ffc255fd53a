//! Beam search for one reply, with `transformers`' rules. One beam is greedy decoding.

use super::chat::Token;

/// A reply that is being written.
#[derive(Clone)]
pub struct Draft {
    ids: Vec<u32>,
    log_likelihood: f32,
    /// What the decoder reads next.
    pub next: Token,
    /// For each token that it has read, which beam it was then.
    pub lanes: Vec<usize>,
}

#[derive(Clone, Copy)]
pub struct Rules {
    pub beams: usize,
    /// A reply's log-likelihood is divided by this power of its length.
    pub length_penalty: f32,
    /// The token that ends a reply.
    pub end: u32,
}

pub struct Search {
    /// The likeliest first. None is left once the search is over.
    pub open: Vec<Draft>,
    /// Each with its score, the best first.
    ended: Vec<(f32, Vec<u32>)>,
    /// The ids of each name that the prompt follows with an object's token, and that object.
    names: Vec<(Vec<u32>, usize)>,
    rules: Rules,
}

impl Search {
    pub fn new(rules: Rules, names: Vec<(Vec<u32>, usize)>) -> Self {
        let empty =
            Draft { ids: Vec::new(), log_likelihood: 0.0, next: Token::Id(0), lanes: Vec::new() };
        Self { open: vec![empty], ended: Vec::new(), names, rules }
    }

    /// `likeliest` has some next tokens for each open draft, with their log-probabilities.
    pub fn step(&mut self, likeliest: &[Vec<(u32, f32)>], is_last: bool) {
        let Rules { beams, length_penalty, end } = self.rules;
        let score =
            |draft: &Draft| draft.log_likelihood / (draft.ids.len() as f32).powf(length_penalty);
        let mut drafts = Vec::new();
        for (draft, tokens) in std::mem::take(&mut self.open).into_iter().zip(likeliest) {
            drafts.extend(self.extensions(draft, tokens));
        }
        drafts.sort_by(|a, b| b.log_likelihood.total_cmp(&a.log_likelihood));
        for (rank, mut draft) in drafts.into_iter().enumerate() {
            let has_ended = is_last || draft.next == Token::Id(end);
            if has_ended && rank < beams {
                self.ended.push((score(&draft), draft.ids));
            } else if !has_ended && self.open.len() < beams {
                draft.lanes.push(self.open.len());
                self.open.push(draft);
            }
        }
        self.ended.sort_by(|a, b| b.0.total_cmp(&a.0));
        let worst_kept = self.ended.get(beams - 1);
        if worst_kept.zip(self.open.first()).is_some_and(|(worst, best)| score(best) <= worst.0) {
            self.open.clear();
        }
    }

    /// A name that has just been read is followed by its object's token, as it was in training.
    fn extensions(&self, draft: Draft, tokens: &[(u32, f32)]) -> Vec<Draft> {
        let named = self.names.iter().find(|(name, _)| draft.ids.ends_with(name));
        if let (Token::Id(_), Some(&(_, object))) = (draft.next, named) {
            return vec![Draft { next: Token::Object(object), ..draft }];
        }
        let extend = |&(id, log_probability): &(u32, f32)| Draft {
            ids: [&draft.ids[..], &[id]].concat(),
            log_likelihood: draft.log_likelihood + log_probability,
            next: Token::Id(id),
            lanes: draft.lanes.clone(),
        };
        tokens.iter().map(extend).collect()
    }

    /// Without the token that ends it.
    pub fn best(&self) -> &[u32] {
        let ids = self.ended.first().map_or(&[][..], |(_, ids)| ids);
        ids.strip_suffix(&[self.rules.end]).unwrap_or(ids)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const END: u32 = 1;

    #[test]
    fn a_name_is_followed_by_its_object_once() {
        let rules = Rules { beams: 1, length_penalty: 1.0, end: END };
        let mut search = Search::new(rules, vec![(vec![7, 8], 2)]);
        let read = [7, 8, 9, 5, END].map(|id| {
            search.step(&[vec![(id, -1.0)]], false);
            search.open.first().map(|draft| draft.next)
        });
        let expected = [Token::Id(7), Token::Id(8), Token::Object(2), Token::Id(5)].map(Some);
        assert_eq!(read[..], [&expected[..], &[None]].concat());
        assert_eq!(search.best(), [7, 8, 5]);
    }

    #[test]
    fn a_second_beam_finds_the_reply_that_is_likelier_per_token() {
        let next = |ids: &[u32]| match ids {
            [] => vec![(2, -0.5), (3, -1.0), (END, -9.0)],
            [2] => vec![(END, -0.5), (4, -5.0)],
            [3] => vec![(5, -0.1), (END, -5.0)],
            _ => vec![(END, -0.1), (4, -5.0)],
        };
        let best = |beams, length_penalty| {
            let mut search = Search::new(Rules { beams, length_penalty, end: END }, Vec::new());
            while !search.open.is_empty() {
                search.step(&Vec::from_iter(search.open.iter().map(|own| next(&own.ids))), false);
            }
            search.best().to_vec()
        };
        assert_eq!([best(1, 1.0), best(2, 0.0), best(2, 1.0)], [vec![2], vec![2], vec![3, 5]]);
    }
}
