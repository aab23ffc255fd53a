//! Faults that users of other ranking libraries have met.

use align_losses::{
    ApproxMrrLossConfig, ApproxNdcgLossConfig, ListMleLossConfig, MrrConfig, NdcgConfig,
    PairwiseHingeLossConfig, PairwiseLogisticLossConfig, RankingLoss, composed,
};
use burn::nn::loss::Reduction;
use burn::tensor::backend::AutodiffBackend;
use rand::seq::SliceRandom;

use crate::support::{Lists, Outcome, all_losses, assert_close, host, rearrange, rng};

/// The mean loss and its gradient, fused and then composed.
fn both_paths<B: AutodiffBackend>(lists: &Lists, loss: &RankingLoss) -> [Outcome; 2] {
    let outcome = || {
        let (scores, labels, mask) = lists.tensors::<B>();
        let scores = scores.require_grad();
        Outcome::of(loss.forward(scores.clone(), labels, mask, Reduction::Mean), &[scores])
    };
    [outcome(), composed(outcome)]
}

pub fn list_mle_ignores_any_padding<B: AutodiffBackend>() {
    let places = [None, Some(0), None, Some(1), None];
    for (places, filler) in [(&places[1..4], 0.0), (&places[..], 9.0), (&places[..], f32::NAN)] {
        let lists = Lists::one(&[1.5, 0.3], &[2.0, 1.0]).rearranged(places, filler);
        for found in both_paths::<B>(&lists, &ListMleLossConfig::new().init()) {
            assert_close(&found.values, &[0.2633], 2e-4, filler);
            assert_close(
                &found.gradient,
                &rearrange(&[-0.2315, 0.2315], 2, places, 0.0),
                2e-4,
                filler,
            );
        }
    }
}

pub fn tied_labels_give_no_pairwise_loss<B: AutodiffBackend>() {
    for loss in [
        PairwiseLogisticLossConfig::new().init(),
        PairwiseHingeLossConfig::new().init(),
        PairwiseLogisticLossConfig::new().with_lambda_rank(Some(NdcgConfig::new())).init(),
    ] {
        for label in [0.0, 2.0] {
            for found in both_paths::<B>(&Lists::one(&[0.3, -1.0, 2.0], &[label; 3]), &loss) {
                assert_eq!((found.values, found.gradient), (vec![0.0], vec![0.0; 3]), "{loss:?}");
            }
        }
    }
}

pub fn large_scores_and_labels_stay_finite<B: AutodiffBackend>() {
    let scores: Vec<_> = (0..112).map(|step| 9.0 * step as f32).collect();
    let mut labels = scores.clone();
    labels.shuffle(&mut rng(0));
    let lists = Lists::one(&scores, &labels);
    for loss in all_losses() {
        let [fused, composed] = both_paths::<B>(&lists, &loss);
        fused.assert_equals(&composed, &loss);
        assert!(fused.values[0].is_finite());
    }
    let (scores, _, mask) = lists.tensors::<B>();
    let ideal = NdcgConfig::new().init().forward_no_reduction(scores.clone(), scores, mask);
    assert_close(&host(ideal), &[1.0], 1e-6, "the ideal order");
}

pub fn smoothed_metrics_tend_to_the_exact_ones<B: AutodiffBackend>() {
    let lists = Lists::random(0, 12, 1.0);
    let (scores, labels, mask) = lists.tensors::<B>();
    let smoothed = |alpha| {
        let ndcg = ApproxNdcgLossConfig::new().with_alpha(alpha);
        [
            ndcg.init(),
            ndcg.with_top(Some(3)).init(),
            ApproxMrrLossConfig::new().with_alpha(alpha).init(),
        ]
    };
    let exact = [
        NdcgConfig::new().init(),
        NdcgConfig::new().with_top(Some(3)).init(),
        MrrConfig::new().init(),
    ];
    for (index, metric) in exact.iter().enumerate() {
        let exact = host(metric.forward_no_reduction(scores.clone(), labels.clone(), mask.clone()));
        let gaps = [1.0, 1e5].map(|alpha| {
            let losses = lists.outcome::<B>(&smoothed(alpha)[index]).values;
            losses.iter().zip(&exact).map(|(loss, exact)| (loss + exact).abs()).sum::<f32>()
        });
        assert!(gaps[0] > 1e-2 && gaps[1] < 1e-5, "{metric:?}: {gaps:?}");
    }
}
