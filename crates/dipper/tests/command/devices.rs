//! A device that is named runs or fails, and the one in use is printed.

use crate::scene::{Expect, GREEDY, Scene, case, fixture, flags_of, number};

const GPU: &str = if cfg!(target_os = "macos") { "metal" } else { "vulkan" };

#[test]
fn the_device_and_the_precision_are_printed() {
    let notes = Scene::new().run(&fixture("k3"), "--ids 1 --max-tokens 1").succeeds().notes;
    assert!(notes.starts_with("Kimi K3 on cpu (") && notes.contains("native"), "{notes}");
}

#[cfg(target_os = "linux")]
#[test]
fn without_a_gpu_a_named_one_fails_and_auto_says_why_it_took_the_cpu() {
    let scene = Scene::new();
    let run = |device: &str| {
        let mut command = scene.run(&fixture("k3"), &format!("--ids 1 --max-tokens 1 --device {device}"));
        command.envs(["VK_DRIVER_FILES", "VK_ICD_FILENAMES"].map(|name| (name, scene.path("no-driver.json"))));
        command.env("CUDA_VISIBLE_DEVICES", "-1");
        command
    };
    run("vulkan").is_refused(&["Vulkan", "driver", "--device cpu"]);
    run("metal").is_refused(&["Metal", "Mac"]);
    let notes = run("auto").succeeds().notes;
    assert!(notes.contains("no GPU is used: ") && notes.contains("driver") && notes.contains("on cpu"), "{notes}");
}

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn kimi_k3s_93_layers_answer_alike_on_the_gpu_with_nothing_on_the_cpu() {
    let (scene, model) = (Scene::new(), fixture("k3-deep"));
    let chat = format!("{GREEDY} -p 'Why is the sky blue?' --reasoning-effort none --max-tokens 24");
    for flags in [chat, flags_of(&case(&model, "answer"))] {
        let [cpu, gpu] =
            ["cpu", GPU].map(|device| scene.run(&model, &format!("{flags} --profile --device {device}")).json());
        assert_eq!(gpu["device"], GPU);
        assert_eq!(gpu["output_ids"], cpu["output_ids"]);
        for phase in [&gpu["profile"]["prefill"], &gpu["profile"]["decode"]] {
            assert_eq!(phase["cpu"]["launches"], 0);
            assert!(number(&phase["gpu"]["launches"]) > 93.0);
        }
    }
}

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn the_optional_kernels_that_are_used_are_those_that_the_device_names() {
    let scene = Scene::new();
    let result = scene.dipper(&format!("bench kernels --device {GPU}")).json();
    let (device, kernels) = (result["device"].as_str().unwrap(), result["kernels"].as_array().unwrap());
    for kernel in kernels {
        let refusal = format!("no {}, since", kernel["name"].as_str().unwrap());
        assert_eq!(device.contains(&refusal), !kernel["refusal"].is_null(), "{result}");
    }
    assert_eq!(device.contains("portable kernels"), kernels.iter().all(|kernel| !kernel["refusal"].is_null()));
    scene.dipper("bench kernels --device cpu").is_refused(&["--device metal or vulkan"]);
}
