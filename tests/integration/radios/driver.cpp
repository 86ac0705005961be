// A SoapySDR driver for the tests. It streams a simulated band in real time, at the tuned frequency.
//
// Arguments: directory, format (CS8, CS16 or CF32), clock=0 for no timestamps, and encode_state=1 for floats whose I is
// the sample index and whose Q is the center frequency in MHz, or -1 while the tuner settles.
// Files in the directory: HZ.cf32 is an emitter at that frequency, looped; `muted` disables all emitters; `unplugged`
// disconnects the radio; `overflow` holds a number of samples to drop, and is then removed.
//
// `driver=simulated` is an ideal radio. The drivers uhd, plutosdr, hackrf, lime and rtlsdr add the deviations of the
// real modules of those names; src/radioscape/spectrum/radios/profiles.py gives the sources. They append each setting
// to the file `settings` in the directory, as a KEY=VALUE line.
#include <SoapySDR/Device.hpp>
#include <SoapySDR/Registry.hpp>
#include <algorithm>
#include <chrono>
#include <complex>
#include <deque>
#include <filesystem>
#include <fstream>
#include <map>
#include <random>
#include <thread>

namespace fs = std::filesystem;
using namespace SoapySDR;
using Clock = std::chrono::steady_clock;
using Sample = std::complex<float>;

static const double SETTLE_S = 0.001;
static const double BUFFER_S = 1.0;
static const double EMITTER_HZ = 2e6;
static const double TUNING_GAP_LOW_HZ = 3.0e9;
static const double TUNING_GAP_HIGH_HZ = 3.1e9;

static std::string getArgument(const Kwargs &args, const std::string &key, const std::string &defaultValue = "") {
    return args.count(key) ? args.at(key) : defaultValue;
}

class TestRadio : public Device {
protected:
    struct Tuning { long long startSample; double hz; };
    struct Emitter { double hz; std::vector<Sample> samples; };
    fs::path directory;
    std::string native, antenna = "RX";
    bool hasClock, encodesState, isActive = false;
    double rate = 4e6, gain = 0;
    long long nextSample = 0;
    Clock::time_point startTime;
    std::deque<Tuning> tunings{{0, 100e6}};  // buffered samples retain their original tuning
    std::vector<Emitter> emitters;
    std::vector<Sample> noise, mixed;

    long long countElapsedSamples() const { return isActive ? std::chrono::duration<double>(Clock::now() - startTime).count() * rate : 0; }
    void checkConnected() const { if (fs::exists(directory / "unplugged")) throw std::runtime_error("USB transfer failed"); }

    void mix(size_t count) {
        const Tuning tuning = tunings.front();
        const float amplitude = std::pow(10.0, (gain - 20) / 20);
        const auto isSettling = [&](size_t i) { return nextSample + (long long)i < tuning.startSample + SETTLE_S * rate; };
        mixed.resize(count);
        if (encodesState) {
            for (size_t i = 0; i < count; i++) mixed[i] = Sample(nextSample + i, isSettling(i) ? -1 : tuning.hz / 1e6);
            return;
        }
        for (size_t i = 0; i < count; i++) mixed[i] = noise[(nextSample + i) % noise.size()];
        if (!fs::exists(directory / "muted")) for (const auto &emitter : emitters) {
            const double phaseStep = 2 * M_PI * (emitter.hz - tuning.hz) / rate;
            if (std::abs(emitter.hz - tuning.hz) > (rate - EMITTER_HZ) / 2) continue;
            std::complex<double> phase = std::polar(1.0, phaseStep * nextSample), step = std::polar(1.0, phaseStep);
            for (size_t i = 0; i < count; i++, phase *= step)
                mixed[i] += emitter.samples[(nextSample + i) % emitter.samples.size()] * Sample(phase);
        }
        for (size_t i = 0; i < count; i++) mixed[i] = isSettling(i) ? 30.0f * noise[i % noise.size()] : amplitude * mixed[i];
    }

    // Copies up to `count` samples from `nextSample`, up to the next retune, and returns their count.
    size_t copySamples(void *buffer, size_t count) {
        while (tunings.size() > 1 && tunings[1].startSample <= nextSample) tunings.pop_front();
        if (tunings.size() > 1) count = std::min<size_t>(count, tunings[1].startSample - nextSample);
        mix(count);
        if (native == "CS8") store<int8_t>(buffer, 128, -128, 127);
        else if (native == "CS16") store<int16_t>(buffer, 2048, -2048, 2047);
        else std::copy(mixed.begin(), mixed.end(), static_cast<Sample *>(buffer));
        nextSample += count;
        return count;
    }

    template <class Number> void store(void *buffer, float scale, float minValue, float maxValue) {
        const float *values = reinterpret_cast<const float *>(mixed.data());
        for (size_t i = 0; i < 2 * mixed.size(); i++)
            static_cast<Number *>(buffer)[i] = std::clamp(std::rint(values[i] * scale), minValue, maxValue);
    }

public:
    explicit TestRadio(const Kwargs &args)
        : directory(getArgument(args, "directory")), native(getArgument(args, "format", "CS16")),
          hasClock(getArgument(args, "clock") != "0"), encodesState(getArgument(args, "encode_state") == "1"), noise(400009) {
        if (encodesState) native = "CF32";
        std::mt19937 random(1);
        std::normal_distribution<float> normal(0, 0.012f);
        for (auto &sample : noise) sample = {normal(random), normal(random)};
        if (!directory.empty()) for (const auto &file : fs::directory_iterator(directory)) {
            if (file.path().extension() != ".cf32") continue;
            Emitter emitter{std::stod(file.path().stem()), std::vector<Sample>(file.file_size() / sizeof(Sample))};
            std::ifstream(file.path(), std::ios::binary).read((char *)emitter.samples.data(), file.file_size());
            emitters.push_back(emitter);
        }
    }

    Kwargs getHardwareInfo() const override { return {{"simulated", "true"}}; }
    size_t getNumChannels(int direction) const override { return direction == SOAPY_SDR_RX; }
    std::vector<std::string> listAntennas(int, size_t) const override { return {"RX", "TX/RX"}; }
    void setAntenna(int, size_t, const std::string &name) override { antenna = name; }
    Range getGainRange(int, size_t) const override { return {0, 40}; }
    void setGain(int, size_t, double db) override { gain = db; }
    RangeList getSampleRateRange(int, size_t) const override { return {{1e6, 20e6}}; }
    void setSampleRate(int, size_t, double hz) override { rate = hz; }
    double getSampleRate(int, size_t) const override { return rate; }
    RangeList getFrequencyRange(int, size_t) const override { return {{70e6, 6e9}}; }
    double getFrequency(int, size_t) const override { return tunings.back().hz; }

    // Like some real tuners, it has a gap in its reported frequency range.
    void setFrequency(int, size_t, double hz, const Kwargs &) override {
        checkConnected();
        tunings.push_back({countElapsedSamples(), TUNING_GAP_LOW_HZ < hz && hz < TUNING_GAP_HIGH_HZ ? TUNING_GAP_LOW_HZ : hz});
    }

    std::string getNativeStreamFormat(int, size_t, double &fullScale) const override {
        fullScale = native == "CS8" ? 128 : native == "CS16" ? 2048 : 1;
        return native;
    }

    Stream *setupStream(int, const std::string &format, const std::vector<size_t> &, const Kwargs &) override {
        if (format != native) throw std::runtime_error("not the native format: " + format);
        return reinterpret_cast<Stream *>(this);
    }

    int activateStream(Stream *, int, long long, size_t) override { startTime = Clock::now(), isActive = true; return 0; }
    int deactivateStream(Stream *, int, long long) override { isActive = false; return 0; }

    int readStream(Stream *, void *const *buffers, size_t count, int &flags, long long &timeNs, long timeoutUs) override {
        flags = 0;
        if (fs::exists(directory / "unplugged")) return SOAPY_SDR_STREAM_ERROR;
        long long dropped = 0;
        if (std::ifstream(directory / "overflow") >> dropped) fs::remove(directory / "overflow");
        if (countElapsedSamples() - nextSample > BUFFER_S * rate) dropped = countElapsedSamples() - nextSample;
        if (dropped) { nextSample += dropped; return SOAPY_SDR_OVERFLOW; }

        const double waitUs = (nextSample + (long long)count - countElapsedSamples()) / rate * 1e6;
        if (waitUs > 0) std::this_thread::sleep_for(std::chrono::microseconds(std::min<long>(waitUs, timeoutUs)));
        if (waitUs > timeoutUs) return SOAPY_SDR_TIMEOUT;
        if (hasClock) flags = SOAPY_SDR_HAS_TIME, timeNs = std::llround(nextSample / rate * 1e9);
        return copySamples(buffers[0], count);
    }
};

static RangeList createSteps(const std::vector<double> &valuesMHz) {
    RangeList ranges;
    for (double mhz : valuesMHz) ranges.emplace_back(mhz * 1e6, mhz * 1e6);
    return ranges;
}

// As real hardware does, it delivers only complete buffers, from a queue of limited length.
class BufferedRadio : public TestRadio {
    std::deque<long long> queue;  // the first sample of each complete buffer
    long long fillStart = 0, bufferEnd = 0;
    bool hasOverflowed = false;

protected:
    long long bufferLength = 2040;
    size_t maxBufferCount = 16;
    double linkRate = INFINITY;  // samples per second
    int ticksPerSample = 1;      // in the timestamp of a buffer's start
    bool reportsOverflow = true;
    double bandwidth = 0;
    std::map<std::string, Range> stages{{"PGA", {0, 76}}};

    template <class Value> void record(const std::string &key, const Value &value) const {
        std::ofstream(directory / "settings", std::ios::app) << std::fixed << key << '=' << value << '\n';
    }

    virtual void applyStreamArguments(const Kwargs &) {}

public:
    explicit BufferedRadio(const Kwargs &args) : TestRadio(args) { record("opened", getArgument(args, "serial")); }

    std::vector<std::string> listGains(int, size_t) const override {
        std::vector<std::string> names;
        for (const auto &stage : stages) names.push_back(stage.first);
        return names;
    }
    Range getGainRange(int direction, size_t channel) const override { return Device::getGainRange(direction, channel); }
    Range getGainRange(int, size_t, const std::string &name) const override { return stages.at(name); }
    void setGain(int, size_t, double db) override { record("gain", db); }
    void setGain(int, size_t, const std::string &name, double db) override { record(name, db); }
    void setAntenna(int, size_t, const std::string &name) override { record("antenna", name); }
    void setBandwidth(int, size_t, double hz) override { bandwidth = hz; }
    double getBandwidth(int, size_t) const override { return bandwidth; }
    size_t getStreamMTU(Stream *) const override { return bufferLength; }

    Stream *setupStream(int direction, const std::string &format, const std::vector<size_t> &channels, const Kwargs &args) override {
        applyStreamArguments(args);
        record("queue_s", bufferLength * maxBufferCount / rate);
        return TestRadio::setupStream(direction, format, channels, args);
    }

    int readStream(Stream *, void *const *buffers, size_t count, int &flags, long long &timeNs, long timeoutUs) override {
        flags = 0;
        if (fs::exists(directory / "unplugged")) return SOAPY_SDR_STREAM_ERROR;
        if (nextSample == bufferEnd) {
            const double waitUs = queue.empty() ? (fillStart + bufferLength - countElapsedSamples()) / rate * 1e6 + 1 : 0;
            if (waitUs > 0) std::this_thread::sleep_for(std::chrono::microseconds(std::min<long>(waitUs, timeoutUs)));
            for (; fillStart + bufferLength <= countElapsedSamples(); fillStart += bufferLength) {
                if (queue.size() < maxBufferCount) queue.push_back(fillStart);
                else hasOverflowed = reportsOverflow;
            }
            if (hasOverflowed) { hasOverflowed = false, queue.clear(); return SOAPY_SDR_OVERFLOW; }
            if (queue.empty()) return SOAPY_SDR_TIMEOUT;
            nextSample = queue.front(), bufferEnd = nextSample + bufferLength;
            queue.pop_front();
            std::this_thread::sleep_for(std::chrono::duration<double>(bufferLength / linkRate));
        }
        const long long ticks = nextSample + (ticksPerSample - 1) * (bufferEnd - bufferLength);
        if (hasClock) flags = SOAPY_SDR_HAS_TIME, timeNs = std::llround(ticks / rate * 1e9);
        return copySamples(buffers[0], std::min<size_t>(count, bufferEnd - nextSample));
    }
};

// It lists only the divisors of its current master clock, and changes that clock for a requested rate.
class B210 : public BufferedRadio {
    double clockHz = 16e6;

public:
    explicit B210(const Kwargs &args) : BufferedRadio(args) { maxBufferCount = std::stoi(getArgument(args, "num_recv_frames", "16")); }
    RangeList getSampleRateRange(int, size_t) const override {
        RangeList ranges;
        for (int divisor = 128; divisor > 0; divisor--) ranges.emplace_back(clockHz / divisor, clockHz / divisor);
        return ranges;
    }
    void setSampleRate(int, size_t, double hz) override { clockHz = rate = std::min(hz, 61.44e6); }
    RangeList getBandwidthRange(int, size_t) const override { return {{0.2e6, 56e6}}; }

    // UHD fills a read from as many packets as it needs. Its queue's length is kept, in fewer and larger buffers.
    void applyStreamArguments(const Kwargs &) override {
        if (maxBufferCount >= 64) bufferLength *= 16, maxBufferCount /= 16;
    }
    size_t getStreamMTU(Stream *) const override { return 2040; }
};

// Its link is slower than most of its rates, and it drops samples without an overflow or timestamps.
class Pluto : public BufferedRadio {
    double maxBandwidth;

    void applyStreamArguments(const Kwargs &args) override {
        bufferLength = args.count("bufflen") ? std::stoi(args.at("bufflen")) : std::exp2(std::ceil(std::log2(rate / 60)));
    }

public:
    explicit Pluto(const Kwargs &args) : BufferedRadio(args), maxBandwidth(std::stod(getArgument(args, "max_bandwidth", "56e6"))) {
        hasClock = reportsOverflow = false, maxBufferCount = 4, linkRate = 6e6;
    }
    RangeList getSampleRateRange(int, size_t) const override { return {{25e6 / 384, 61.44e6}}; }
    RangeList getBandwidthRange(int, size_t) const override { return createSteps({0.2, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10}); }
    void setBandwidth(int, size_t, double hz) override { bandwidth = std::min(hz, maxBandwidth); }
};

// It echoes any rate, has filter steps, and enables its RF amplifier for a total gain above 51 dB.
class HackRf : public BufferedRadio {
public:
    explicit HackRf(const Kwargs &args) : BufferedRadio(args) {
        hasClock = false, bufferLength = 131072, maxBufferCount = 15;
        stages = {{"LNA", {0, 40}}, {"VGA", {0, 62}}, {"AMP", {0, 14}}};
    }
    RangeList getSampleRateRange(int, size_t) const override {
        return createSteps({1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20});
    }
    RangeList getBandwidthRange(int, size_t) const override {
        return createSteps({1.75, 2.5, 3.5, 5, 5.5, 6, 7, 8, 9, 10, 12, 14, 15, 20, 24, 28});
    }
    void setGain(int, size_t, double db) override { record("gain", db), record("AMP", db > 51 ? 14.0 : 0.0); }
};

// A LimeSDR-USB, which starts on its low-band port; or with mini=1 a Mini, which selects its own path.
class Lime : public BufferedRadio {
    bool isMini;

public:
    explicit Lime(const Kwargs &args) : BufferedRadio(args), isMini(args.count("mini")) {
        bufferLength = 1020, maxBufferCount = 4096;
        record("antenna", isMini ? "Auto" : "LNAL");
    }
    std::vector<std::string> listAntennas(int, size_t) const override {
        if (isMini) return {"NONE", "LNAH", "LNAL_NC", "LNAW", "Auto"};
        return {"NONE", "LNAH", "LNAL", "LNAW", "LB1", "LB2"};
    }
};

// It throws for a rate outside its ranges, and its timestamps count bytes.
class RtlSdr : public BufferedRadio {
    void applyStreamArguments(const Kwargs &args) override {
        bufferLength = std::stoi(getArgument(args, "bufflen", "262144")) / 2;
        maxBufferCount = std::stoi(getArgument(args, "buffers", "15"));
    }

public:
    explicit RtlSdr(const Kwargs &args) : BufferedRadio(args) { ticksPerSample = 2; }
    RangeList getSampleRateRange(int, size_t) const override { return {{225001, 300000}, {900001, 3200000}}; }
    void setSampleRate(int, size_t, double hz) override {
        if (hz > 3.2e6) throw std::runtime_error("setSampleRate failed: RTL-SDR does not support this sample rate");
        rate = hz;
    }
};

static KwargsList findRadio(const Kwargs &args) {
    if (!args.count("driver") || fs::exists(fs::path(getArgument(args, "directory")) / "unplugged")) return {};
    if (args.at("driver") == "simulated") return {{{"label", "Simulated radio"}, {"serial", "1"}}};
    KwargsList matches;
    for (const std::string serial : {"0000000000000000457863c8214e1d1f", "0000000000000000a06063c8234b5d1f"}) {
        if (getArgument(args, "serial", serial) != serial) continue;  // real drivers match only a complete serial
        matches.push_back({{"label", "Simulated radio"}, {"serial", serial}});
        if (args.at("driver") == "uhd") matches.back()["type"] = "b200";
    }
    return matches;
}

template <class Radio> static Device *makeRadio(const Kwargs &args) { return new Radio(args); }

static Registry registrations[] = {
    {"simulated", findRadio, makeRadio<TestRadio>, SOAPY_SDR_ABI_VERSION},
    {"uhd", findRadio, makeRadio<B210>, SOAPY_SDR_ABI_VERSION},
    {"plutosdr", findRadio, makeRadio<Pluto>, SOAPY_SDR_ABI_VERSION},
    {"hackrf", findRadio, makeRadio<HackRf>, SOAPY_SDR_ABI_VERSION},
    {"lime", findRadio, makeRadio<Lime>, SOAPY_SDR_ABI_VERSION},
    {"rtlsdr", findRadio, makeRadio<RtlSdr>, SOAPY_SDR_ABI_VERSION},
};
