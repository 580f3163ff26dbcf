// Stands in for NVRTC: g++ turns a kernel into a shared library, which the driver takes for machine code.

#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <unistd.h>

namespace {

enum Status { SUCCESS = 0, COMPILATION_FAILED = 6 };

// Every access is checked for its alignment, and every index into an array for its range.
constexpr char COMPILE[] = "g++ -std=c++17 -O1 -pipe -w -fmax-errors=3 -shared -fPIC -nostdlib -fvisibility=hidden "
                           "-fno-gnu-unique -fno-exceptions -fno-strict-aliasing -fwrapv -fno-math-errno "
                           "-ffp-contract=off -mfma -fsanitize=alignment,bounds -fno-sanitize-recover=all "
                           "-include '" HEADERS "/hardware.h'";
constexpr int ARCHITECTURES[] = {80, 86, 89, 90, 120};

struct Program {
    std::string entry, source, log, code;
};

std::string read_file(const std::string &path) {
    return (std::ostringstream() << std::ifstream(path, std::ios::binary).rdbuf()).str();
}

// Blanks each function that holds `word`, since hardware.h has its twin. Lines keep their numbers.
void cut_functions(std::string &source, const char *word) {
    for (size_t place = 0; (place = source.find(word, place)) != std::string::npos; place++) {
        const size_t device = source.rfind("DEVICE ", place), end = source.find("\n}", place);
        if (device == std::string::npos || end == std::string::npos) {
            continue;
        }
        size_t start = source.rfind('\n', device) + 1;
        const size_t line_before = source.rfind('\n', start - 2) + 1;
        start = source.compare(line_before, 9, "template ") == 0 && source[start - 2] == '>' ? line_before : start;
        for (size_t index = start; index < end + 2; index++) {
            source[index] = source[index] == '\n' ? '\n' : ' ';
        }
    }
}

} // namespace

extern "C" {

Status nvrtcVersion(int *major, int *minor) { return *major = MAJOR, *minor = MINOR, SUCCESS; }
Status nvrtcGetNumSupportedArchs(int *count) { return *count = std::size(ARCHITECTURES), SUCCESS; }
Status nvrtcGetSupportedArchs(int *numbers) { return memcpy(numbers, ARCHITECTURES, sizeof ARCHITECTURES), SUCCESS; }

// A program is named after its kernel: `ENTRY.cu`.
Status nvrtcCreateProgram(Program **program, const char *source, const char *name, int, void *, void *) {
    return *program = new Program{std::filesystem::path(name).stem(), source, "", ""}, SUCCESS;
}

Status nvrtcDestroyProgram(Program **program) { return delete *program, SUCCESS; }

Status nvrtcCompileProgram(Program *program, int count, const char *const *options) {
    std::string source = program->source, command = COMPILE;
    for (const char *word : {" asm(", " asm volatile(", " extern __shared__ "}) {
        cut_functions(source, word);
    }
    for (const std::string option : std::basic_string_view(options, count)) {
        if (option.starts_with("--define-macro=")) {
            command += " -D" + option.substr(option.find('=') + 1);
        }
    }
    // The latest source of each kernel stays there, for the lines that errors name.
    const std::filesystem::path folder = std::filesystem::temp_directory_path() / "dipper-emulated-sources";
    const std::string kept = folder / (program->entry + ".cu"), own = folder / std::to_string(gettid());
    std::filesystem::create_directories(folder);
    std::ofstream(own + ".cpp")
        << "#line 1 \"" << kept << "\"\n" << source << "\nextern \"C\" u8 __bss_start[], _end[];\n"
        << "extern \"C\" [[gnu::visibility(\"default\")]] const machine::Kernel emulated_kernel = {\n"
        << "[](const void *arguments) { " << program->entry << "(*static_cast<const Arguments *>(arguments)); },\n"
        << "sizeof(Arguments), THREADS, __bss_start, _end};\n";
    std::ofstream(kept) << program->source;
    const int status = system((command + " '" + own + ".cpp' -o '" + own + ".so' 2>'" + own + ".log'").c_str());
    program->log = read_file(own + ".log") + '\0';
    program->code = read_file(own + ".so");
    for (const char *ending : {".cpp", ".so", ".log"}) {
        std::filesystem::remove(own + ending);
    }
    return status == 0 ? SUCCESS : COMPILATION_FAILED;
}

Status nvrtcGetProgramLogSize(const Program *program, size_t *size) { return *size = program->log.size(), SUCCESS; }
Status nvrtcGetProgramLog(const Program *program, char *log) { return program->log.copy(log, -1), SUCCESS; }
Status nvrtcGetCUBINSize(const Program *program, size_t *size) { return *size = program->code.size(), SUCCESS; }
Status nvrtcGetCUBIN(const Program *program, char *code) { return program->code.copy(code, -1), SUCCESS; }
}
