//! The classes of VCR's annotated objects.

use std::collections::HashMap;
use std::sync::LazyLock;

/// COCO's classes in its own order, as VCR spells them.
const COCO: &str = "person bicycle car motorcycle airplane bus train truck boat trafficlight \
    firehydrant stopsign parkingmeter bench bird cat dog horse sheep cow elephant bear zebra \
    giraffe backpack umbrella handbag tie suitcase frisbee skis snowboard sportsball kite \
    baseballbat baseballglove skateboard surfboard tennisracket bottle wineglass cup fork knife \
    spoon bowl banana apple sandwich orange broccoli carrot hotdog pizza donut cake chair couch \
    pottedplant bed diningtable toilet tv laptop mouse remote keyboard cellphone microwave oven \
    toaster sink refrigerator book clock vase scissors teddybear hairdrier toothbrush";

/// The whole image, which is class 0, and COCO's 80.
pub const CLASSES: usize = 81;

pub(super) fn class_of(name: &str) -> Option<usize> {
    static NUMBERS: LazyLock<HashMap<&str, usize>> =
        LazyLock::new(|| COCO.split(' ').zip(1..).collect());
    NUMBERS.get(name.replace(' ', "").as_str()).copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn classes_are_numbered_as_in_the_published_checkpoints() {
        let classes = ["person", "cell phone", "toothbrush", "figure"].map(class_of);
        assert_eq!(classes, [Some(1), Some(68), Some(CLASSES - 1), None]);
    }
}
