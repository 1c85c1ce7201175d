// A strict software model of the AMX instructions, which runtime/vec/amx.h includes in their place. It stops
// the program on any use without a configuration, and touches exactly the bytes that the instructions would.

struct TileState {
  bool isConfigured;
  TileConfig config;
  alignas(64) uint8_t bytes[8][kTileRows][kTileRowBytes];
};

inline TileState& configuredTiles(bool mustBeConfigured = true) {
  thread_local TileState state;
  if (state.isConfigured != mustBeConfigured) __builtin_trap();
  return state;
}

inline void configureTiles(const TileConfig& config) {
  if (config.palette != 1 || config.startRow != 0) __builtin_trap();
  configuredTiles(false) = {true, config, {}};
}

inline void releaseTiles() {
  configuredTiles().isConfigured = false;
}

template <int Tile>
void zeroTile() {
  __builtin_memset(configuredTiles().bytes[Tile], 0, kTileBytes);
}

template <int Tile>
void loadTile(const void* from, int64_t stride) {
  TileState& state = configuredTiles();
  for (int row = 0; row < state.config.rows[Tile]; ++row)
    __builtin_memcpy(state.bytes[Tile][row], static_cast<const uint8_t*>(from) + row * stride,
                     state.config.rowBytes[Tile]);
}

template <int Tile>
void streamTile(const void* from, int64_t stride) {
  loadTile<Tile>(from, stride);
}

template <int Tile>
void storeTile(void* to, int64_t stride) {
  const TileState& state = configuredTiles();
  for (int row = 0; row < state.config.rows[Tile]; ++row)
    __builtin_memcpy(static_cast<uint8_t*>(to) + row * stride, state.bytes[Tile][row],
                     state.config.rowBytes[Tile]);
}

template <int Accumulators, int Left, int Right, bool LeftIsUnsigned = true>
[[gnu::noinline]] void multiplyTiles() {
  static_assert(Accumulators != Left && Accumulators != Right && Left != Right);
  auto& [isConfigured, config, bytes] = configuredTiles();
  if (config.rows[Accumulators] != config.rows[Left] ||
      config.rowBytes[Accumulators] != config.rowBytes[Right] ||
      config.rowBytes[Left] != 4 * config.rows[Right])
    __builtin_trap();
  for (int m = 0; m < config.rows[Accumulators]; ++m) {
    Ints accumulators = loadInts(bytes[Accumulators][m]);
    for (int k = 0; k < config.rows[Right]; ++k) {
      const Ints left = splatWord(&bytes[Left][m][4 * k]), right = loadInts(bytes[Right][k]);
      accumulators = LeftIsUnsigned ? dot(accumulators, left, right) : dot(accumulators, right, left);
    }
    storeInts(bytes[Accumulators][m], accumulators);
  }
}
