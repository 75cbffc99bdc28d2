"""The random walk as a program, with only the steps that the original torch_memory_saver allows."""

import argparse
import json
import os
from pathlib import Path

from support import driver, torch
from walk import TAGS, Walk
from walk_front_ends import FRONT_ENDS


class PortableWalk(Walk):
    """Only what the original torch_memory_saver supports."""

    def allows(self, name):
        # The original would hand out paused blocks, or free them a second time.
        outside_is_paused = "default" in self.paused
        match name:
            case (
                "enter_region_for_all_threads"
                | "allocate_in_paused_tag"
                | "allocate_during_other_calls"
            ):
                return False
            case "allocate":
                return not outside_is_paused or bool(self.scopes and self.scopes[-1].place)
            case "allocate_on_worker" | "enter_pool":
                return not outside_is_paused
            case "enter_region" | "allocate_in_region" | "allocate_in_region_on_worker":
                # PyTorch 2.10 prefers the outermost pool, and no pool can be entered twice.
                nests = torch.__version__ >= "2.11" or not self.scopes
                return nests and all(scope.name != "disable" for scope in self.scopes)
            case "enter_disable":
                return self.front_end.whole_process and not self.scopes
            case "multiply":  # The workspace would be in the region's tag.
                return not self.scopes and not outside_is_paused
            case "capture_in_tag":
                return self.front_end.hook_mode == "preload" and self.allows("capture_outside")
            case "capture_outside":
                return not self.scopes and not self.paused
            case "empty_cache" | "drop_pool":
                return not self.paused
            case "pause":
                return len(self.paused) < len(self.tags)
        return True

    def check_mappings(self):
        super().check_mappings()
        # PyTorch reuses a block that another stream had only once that stream is done with it.
        # Without this wait after each step, two runs could differ in memory by timing alone.
        torch.cuda.synchronize()

    def any_awake_place(self):
        entered = {scope.place.tag for scope in self.scopes if scope.place}
        return self.any_place(set(TAGS) - self.paused - entered)

    def extras_for_capture(self):
        return None, None

    def tags_to_pause(self):
        torch.cuda.synchronize()  # The original does not wait.
        return self.some_of([tag for tag in self.tags if tag not in self.paused])

    def tags_to_resume(self):
        return self.some_of(sorted(self.paused))

    def some_of(self, tags):
        """The original ends the process if a tag is paused, or resumed, twice."""
        if self.random.random() < 0.4:
            return None if len(tags) == len(self.tags) else tags
        return [self.any_of(tags)]


def main():
    parser = argparse.ArgumentParser(description="Takes a portable walk, on the CUDA stand-in.")
    parser.add_argument("front_end", choices=FRONT_ENDS)
    parser.add_argument("seed", type=int)
    parser.add_argument("steps", type=int)
    parser.add_argument("result", type=Path, help="takes the steps and their memory, as JSON")
    arguments = parser.parse_args()
    walk = PortableWalk(FRONT_ENDS[arguments.front_end](), arguments.seed)
    walk.run(steps=arguments.steps)
    result = {"steps": walk.taken, "peak": driver().cuda_stand_in_take_peak_bytes()}
    arguments.result.write_text(json.dumps(result))
    os._exit(0)  # In torch mode the original fails when its pools are destroyed.


if __name__ == "__main__":
    main()
