//! Kernels and their arguments.
//!
//! A launch lists its arguments by name, and the kernel's WGSL declarations are written from that same list, so host
//! and shader cannot disagree. A kernel's file holds only functions. Its entry is `fn(workgroup: u32, thread: u32)`.

use dipper_ops::{Error, Result, Tensor};

use crate::driver::{Buffer, Driver};
use crate::platform;
use crate::unroll::unroll;

/// A function in WGSL, or the platform's own. Every launch of it must give arguments of the same names and kinds, in the same order.
pub struct Kernel {
    /// The entry function, whose name no other kernel with the same constants has.
    pub entry: &'static str,
    /// Its file and those that it needs, beside `math.wgsl`.
    pub sources: &'static [&'static str],
}

/// An argument, and what it declares for a kernel under its `name`. Indices count values from the tensor's start.
#[derive(Clone, Copy)]
pub enum Argument<'a> {
    /// `const name: u32`. Each value is compiled on its own. `THREADS` is the size of a workgroup.
    Constant(usize),
    /// `const name: bool`, likewise.
    Flag(bool),
    /// `const name: u32`, and the cooperative matrices of that size: `Left`, `Right` and their `Sums`.
    Tile(usize),
    /// `arguments.name: u32`
    Word(usize),
    /// `arguments.name: f32`
    Number(f32),
    /// `name(index) -> f32`
    Read(Tensor),
    /// The same, and `name_quad(index, remaining) -> vec4f`: four values, with zeros after the first `remaining`. Where
    /// all rows are [aligned](is_aligned) that is one load, and the index and `remaining` must be multiples of four.
    ReadQuads(Tensor),
    /// `name(index) -> u32`
    ReadWords(Tensor),
    /// `name_chunk(index) -> vec4u`, for a tensor whose rows are aligned.
    ReadChunks(Tensor),
    /// `name(index) -> f32` and `set_name(index, value)`
    Write(Tensor),
    /// `name_quad(index) -> vec4f` and `set_name_quad(index, quad)`, for a tensor whose rows are aligned.
    WriteQuads(Tensor),
    /// `name(index) -> u32` and `set_name(index, value)`
    WriteWords(Tensor),
    /// `name: array<u32>`, or an array of vectors of that many words.
    Array(&'a Buffer, usize),
    /// `name: array<f16>`
    Halves(&'a Buffer),
    /// `name: array<vec4u>`, writable.
    WriteArray(&'a Buffer),
}

/// An argument with its name.
pub type Named<'a> = (&'static str, Argument<'a>);

/// Whether every row of a tensor starts and ends on a multiple of four values.
pub fn is_aligned(tensor: Tensor) -> bool {
    tensor.range().start.is_multiple_of(4) && tensor.width().is_multiple_of(4)
}

impl Argument<'_> {
    /// What the text of the kernel depends on, if anything.
    pub fn variant(self) -> Option<usize> {
        match self {
            Self::Constant(value) | Self::Tile(value) | Self::Array(_, value) => Some(value),
            Self::Flag(value) => Some(value.into()),
            Self::ReadQuads(tensor) => Some(is_aligned(tensor).into()),
            _ => None,
        }
    }
}

/// A kernel's text as it is put together.
#[derive(Default)]
struct Declarations {
    directives: &'static str,
    text: String,
    /// The members of `arguments`, each one word.
    immediates: Vec<String>,
    bindings: Vec<wgpu::BindGroupLayoutEntry>,
}

impl Declarations {
    fn add(&mut self, (name, argument): Named) {
        match argument {
            Argument::Constant(value) => self.text += &format!("const {name} = {value}u;\n"),
            Argument::Flag(value) => self.text += &format!("const {name} = {value};\n"),
            Argument::Tile(size) => self.tile(name, size),
            Argument::Word(_) => self.immediates.push(format!("{name}: u32")),
            Argument::Number(_) => self.immediates.push(format!("{name}: f32")),
            Argument::Read(_) => self.tensor(name, "f32", false),
            Argument::ReadWords(_) => self.tensor(name, "u32", false),
            Argument::ReadChunks(_) => self.chunks(name),
            Argument::Write(_) => self.tensor(name, "f32", true),
            Argument::WriteWords(_) => self.tensor(name, "u32", true),
            Argument::WriteQuads(_) => self.writable_quads(name),
            Argument::ReadQuads(tensor) if is_aligned(tensor) => self.aligned_quads(name),
            Argument::ReadQuads(_) => self.ragged_quads(name),
            Argument::Array(_, 1) => self.array(name, "u32", false),
            Argument::Array(_, words) => self.array(name, &format!("vec{words}u"), false),
            Argument::Halves(_) => self.array(name, "f16", false),
            Argument::WriteArray(_) => self.array(name, "vec4u", true),
        }
    }

    fn array(&mut self, name: &str, element: &str, writable: bool) {
        let (binding, access) = (self.bindings.len() as u32, if writable { "read_write" } else { "read" });
        self.text += &format!("@group(0) @binding({binding}) var<storage, {access}> {name}: array<{element}>;\n");
        let ty = wgpu::BufferBindingType::Storage { read_only: !writable };
        self.bindings.push(wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            // With a size given here, wgpu need not check it at each launch.
            ty: wgpu::BindingType::Buffer {
                ty,
                has_dynamic_offset: false,
                min_binding_size: wgpu::BufferSize::new(16),
            },
            count: None,
        });
    }

    fn tensor(&mut self, name: &str, element: &str, writable: bool) {
        self.array(&format!("{name}_window"), element, writable);
        self.immediates.push(format!("{name}_start: u32"));
        let value = format!("{name}_window[arguments.{name}_start + index]");
        self.text += &format!("fn {name}(index: u32) -> {element} {{ return {value}; }}\n");
        if writable {
            self.text += &format!("fn set_{name}(index: u32, stored: {element}) {{ {value} = stored; }}\n");
        }
    }

    fn aligned_quads(&mut self, name: &str) {
        self.array(&format!("{name}_window"), "vec4f", false);
        self.immediates.push(format!("{name}_start: u32"));
        let quad = format!("{name}_window[arguments.{name}_start / 4u + index / 4u]");
        self.text += &format!("fn {name}(index: u32) -> f32 {{ return {quad}[index % 4u]; }}\n");
        self.text += &format!("fn {name}_quad(index: u32, remaining: u32) -> vec4f {{ return {quad}; }}\n");
    }

    fn chunks(&mut self, name: &str) {
        self.array(&format!("{name}_window"), "vec4u", false);
        self.immediates.push(format!("{name}_start: u32"));
        let chunk = format!("{name}_window[arguments.{name}_start / 4u + index / 4u]");
        self.text += &format!("fn {name}_chunk(index: u32) -> vec4u {{ return {chunk}; }}\n");
    }

    fn writable_quads(&mut self, name: &str) {
        self.array(&format!("{name}_window"), "vec4f", true);
        self.immediates.push(format!("{name}_start: u32"));
        let quad = format!("{name}_window[arguments.{name}_start / 4u + index / 4u]");
        self.text += &format!("fn {name}_quad(index: u32) -> vec4f {{ return {quad}; }}\n");
        self.text += &format!("fn set_{name}_quad(index: u32, stored: vec4f) {{ {quad} = stored; }}\n");
    }

    fn tile(&mut self, name: &'static str, size: usize) {
        // naga takes every argument of a function for one that differs between threads, and so every loop's bound.
        self.directives = "enable f16; enable wgpu_cooperative_matrix; diagnostic(off, derivative_uniformity);";
        self.add((name, Argument::Constant(size)));
        for (alias, parameters) in [("Left", "f16, A"), ("Right", "f16, B"), ("Sums", "f32, C")] {
            self.text += &format!("alias {alias} = coop_mat{size}x{size}<{parameters}>;\n");
        }
    }

    fn ragged_quads(&mut self, name: &str) {
        self.tensor(name, "f32", false);
        self.text += &format!(
            "fn {name}_quad(index: u32, remaining: u32) -> vec4f {{
                let at = index + min(vec4(0u, 1u, 2u, 3u), vec4(remaining - 1u));
                return first_of(vec4({name}(at.x), {name}(at.y), {name}(at.z), {name}(at.w)), remaining);
            }}\n"
        );
    }

    fn module(&self, device: &wgpu::Device, kernel: &Kernel) -> wgpu::ShaderModule {
        let source = wgpu::ShaderSource::Wgsl(self.source(kernel).into());
        let descriptor = wgpu::ShaderModuleDescriptor { label: Some(kernel.entry), source };
        // SAFETY: kernels index within shapes that `Operation::check` has accepted, compare every id that they read
        // with its range before using it, loop only up to those shapes, and divide only by sizes that are not zero.
        unsafe { device.create_shader_module_trusted(descriptor, wgpu::ShaderRuntimeChecks::unchecked()) }
    }

    fn source(&self, kernel: &Kernel) -> String {
        unroll(&format!(
            "{directives}
            {declarations}
            struct Arguments {{ {immediates} }}
            var<immediate> arguments: Arguments;
            @compute @workgroup_size(THREADS)
            fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {{
                {entry}(arguments.first_workgroup + id.x, thread);
            }}
            {math}{sources}",
            directives = self.directives,
            declarations = self.text,
            immediates = self.immediates.join(", "),
            entry = kernel.entry,
            math = include_str!("math.wgsl"),
            sources = kernel.sources.concat(),
        ))
    }
}

/// What is wrong with a kernel's text on any device. wgpu's own errors leave that out.
fn fault_in(source: &str) -> Option<String> {
    use wgpu::naga::valid::{Capabilities, ValidationFlags, Validator};
    match wgpu::naga::front::wgsl::parse_str(source) {
        Ok(module) => {
            let validated = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module);
            validated.err().map(|error| error.emit_to_string(source))
        }
        Err(error) => Some(error.emit_to_string(source)),
    }
}

/// One variant of a kernel, compiled. Its immediates are the first workgroup's number, then those of the arguments.
pub struct Pipeline {
    pub layout: wgpu::BindGroupLayout,
    pub raw: wgpu::ComputePipeline,
}

impl Pipeline {
    pub fn compile(driver: &Driver, kernel: &Kernel, threads: usize, lists: &[&[Named]]) -> Result<Self> {
        driver.check()?;
        let (first, last) = ([("first_workgroup", Argument::Word(0))], [("THREADS", Argument::Constant(threads))]);
        let arguments = [&first[..], &lists.concat(), &last].concat();
        let mut declarations = Declarations::default();
        arguments.iter().for_each(|argument| declarations.add(*argument));

        let (device, label) = (&driver.device, Some(kernel.entry));
        let refusal = |reason| Error::Failed(format!("`{}` does not compile: {reason}", kernel.entry));
        let (module, entry) = match platform::own_module(device, kernel, threads, &arguments) {
            Some(module) => (module.map_err(refusal)?, kernel.entry),
            None => (declarations.module(device, kernel), "main"),
        };
        let layout = device
            .create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries: &declarations.bindings });
        let raw = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
                label,
                bind_group_layouts: &[Some(&layout)],
                immediate_size: 4 * declarations.immediates.len() as u32,
            })),
            module: &module,
            entry_point: Some(entry),
            compilation_options: wgpu::PipelineCompilationOptions {
                zero_initialize_workgroup_memory: false,
                ..Default::default()
            },
            cache: None,
        });
        let Some(reason) = driver.failure() else { return Ok(Self { layout, raw }) };
        let fault = (entry == "main").then(|| fault_in(&declarations.source(kernel))).flatten();
        Err(refusal(fault.map_or(reason.into(), |fault| format!("it is not valid WGSL: {fault}"))))
    }
}
