#include "comm/shuffled_network.hpp"

#include <cstring>
#include <map>
#include <mutex>
#include <random>
#include <thread>
#include <vector>

namespace turnout::test {
namespace {

using comm::Completion, comm::MessageHeader;

struct InFlight {
  MessageHeader header;
  std::string bytes;
};

struct Switchboard {
  std::mutex mutex;
  int addresses = 0;
  std::map<std::string, std::vector<InFlight>> mail;
};

class ShuffledTransport final : public comm::Transport {
 public:
  ShuffledTransport(std::shared_ptr<Switchboard> board, Listener listener,
                    std::function<void(MessageHeader&)> tamper)
      : board_(std::move(board)), listener_(std::move(listener)), tamper_(std::move(tamper)) {
    const std::scoped_lock lock(board_->mutex);
    address_ = std::to_string(++board_->addresses);
    board_->mail[address_];
    random_.seed(static_cast<unsigned>(board_->addresses));
  }
  ~ShuffledTransport() override {
    const std::scoped_lock lock(board_->mutex);
    board_->mail.erase(address_);
  }

  [[nodiscard]] std::string address() const override { return address_; }
  void connect(int peer, const std::string& address) override { peers_[peer] = address; }
  void disconnect(int peer) override { peers_.erase(peer); }

  /// The payload is read late, so that freeing a source too early shows.
  void send(int peer, const MessageHeader& header, const void* payload, std::size_t bytes,
            Completion done) override {
    chores_.emplace_back([this, peer, header, payload, bytes, done] {
      InFlight message = {header,
                          bytes == 0 ? "" : std::string(static_cast<const char*>(payload), bytes)};
      if (tamper_) tamper_(message.header);
      const std::scoped_lock lock(board_->mutex);
      const auto box = peers_.contains(peer) ? board_->mail.find(peers_[peer]) : board_->mail.end();
      if (box != board_->mail.end()) box->second.push_back(std::move(message));
      done(box != board_->mail.end() ? nullptr : "it has gone");
    });
  }

  bool progress() override {
    std::unique_lock lock(board_->mutex);
    for (InFlight& message : std::exchange(board_->mail[address_], {})) {
      chores_.emplace_back([this, message = std::move(message)] {
        listener_.arrived(message.header, message.bytes.size(),
                          std::make_unique<LatePayload>(*this, message.bytes));
      });
    }
    for (const auto& [peer, address] : peers_) {
      if (chores_.empty() && !board_->mail.contains(address)) listener_.lost(peer, "it has gone");
    }
    lock.unlock();
    if (chores_.empty()) return false;
    std::swap(chores_[random_() % chores_.size()], chores_.back());
    const std::function<void()> chore = std::move(chores_.back());
    chores_.pop_back();
    chore();
    return true;
  }

  void sleep(const comm::Wakeup& /*wakeup*/, int /*microseconds*/) override {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }

 private:
  struct LatePayload final : comm::Payload {
    LatePayload(ShuffledTransport& transport, std::string data)
        : owner(transport), bytes(std::move(data)) {}

    void receive(void* destination, Completion done) override {
      owner.chores_.emplace_back([destination, done, data = std::move(bytes)] {
        std::memcpy(destination, data.data(), data.size());
        done(nullptr);
      });
    }

    ShuffledTransport& owner;
    std::string bytes;
  };

  std::shared_ptr<Switchboard> board_;
  Listener listener_;
  std::function<void(MessageHeader&)> tamper_;
  std::string address_;
  std::mt19937 random_;
  std::map<int, std::string> peers_;
  std::vector<std::function<void()>> chores_;
};

}  // namespace

ShuffledNetwork::ShuffledNetwork(const std::function<void(MessageHeader&)>& tamper) {
  comm::transport_factory() = [board = std::make_shared<Switchboard>(), tamper](
                                  const std::string& /*interface*/,
                                  comm::Transport::Listener listener) {
    return std::make_unique<ShuffledTransport>(board, std::move(listener), tamper);
  };
}

}  // namespace turnout::test
