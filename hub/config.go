package hub

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// DefaultEndpoint is the Hub itself.
const DefaultEndpoint = "https://huggingface.co"

const (
	defaultTimeout = 30 * time.Second
	maxTimeout     = 24 * time.Hour
	maxToken       = 16 << 10
)

// Config configures a client. The zero value reads public models from the Hub.
type Config struct {
	// Endpoint is the URL of the Hub or of a mirror.
	Endpoint string
	// Token is sent to the scheme, host and port of Endpoint, and nowhere else.
	Token string
	// Offline forbids requests. Commits are then listed from Cache.
	Offline bool
	Cache   Cache
	// Listings, unless it is empty, is a directory that keeps what Pin has found, for
	// when the endpoint cannot be asked.
	Listings string
	// Timeout is how long to wait for an answer, and to repeat a request that
	// fails; 0 means 30 s. Waits for a rate limit do not count.
	Timeout time.Duration
	// Wait is how long to go on trying an endpoint that has never answered.
	Wait time.Duration
	// Logger is silent if nil.
	Logger *slog.Logger
}

// ConfigFromEnvironment reads the variables and the token file of the Hub's own client.
func ConfigFromEnvironment() (Config, error) {
	config := Config{
		Endpoint: variable("HF_ENDPOINT"), Cache: DefaultCache(),
		Offline: isOn(cmp.Or(variable("HF_HUB_OFFLINE"), variable("TRANSFORMERS_OFFLINE"))),
	}
	if text := variable("HF_HUB_DOWNLOAD_TIMEOUT"); text != "" {
		seconds, err := strconv.ParseFloat(text, 64)
		if err != nil || !(seconds >= 0) {
			return Config{}, fmt.Errorf("HF_HUB_DOWNLOAD_TIMEOUT is %q, which is not a number of seconds", text)
		}
		config.Timeout = time.Duration(min(seconds, maxTimeout.Seconds()) * float64(time.Second))
	}
	if isOn(variable("HF_HUB_DISABLE_IMPLICIT_TOKEN")) {
		return config, nil
	}
	var err error
	if config.Token = cmp.Or(variable("HF_TOKEN"), variable("HUGGING_FACE_HUB_TOKEN")); config.Token == "" {
		config.Token, err = readToken(cmp.Or(pathVariable("HF_TOKEN_PATH"), below(home(), "token")))
	}
	return config, err
}

func readToken(path string) (string, error) {
	file, err := os.Open(path)
	// A cache that several users share often has a token file that only one may read.
	// The home of a service may be /dev/null.
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR) || errors.Is(err, fs.ErrPermission) && variable("HF_TOKEN_PATH") == "" {
		return "", nil
	}
	var text []byte
	if err == nil {
		defer file.Close()
		text, err = io.ReadAll(io.LimitReader(file, maxToken+1))
	}
	if err != nil {
		return "", fmt.Errorf("read the token for the Hub: %w", err)
	}
	return trim(string(text)), nil
}

// DefaultCache returns the cache that the Hub's own client uses, or "" for a user with no home.
func DefaultCache() Cache {
	return Cache(cmp.Or(pathVariable("HF_HUB_CACHE"), pathVariable("HUGGINGFACE_HUB_CACHE"), below(home(), "hub")))
}

func home() string {
	user, _ := os.UserHomeDir()
	return cmp.Or(pathVariable("HF_HOME"), below(cmp.Or(pathVariable("XDG_CACHE_HOME"), below(user, ".cache")), "huggingface"))
}

func below(dir, name string) string {
	if dir == "" {
		return ""
	}
	return filepath.Join(dir, name)
}

func trim(text string) string { return strings.TrimSpace(strings.TrimPrefix(text, "\uFEFF")) }

func variable(name string) string { return trim(os.Getenv(name)) }

// pathVariable expands ~ and the variables that are set.
func pathVariable(name string) string {
	text := variable(name)
	if user, err := os.UserHomeDir(); err == nil && (text == "~" || strings.HasPrefix(text, "~/")) {
		text = user + text[1:]
	}
	return os.Expand(text, func(name string) string {
		if value, ok := os.LookupEnv(name); ok {
			return value
		}
		return "$" + name
	})
}

func isOn(text string) bool {
	return slices.Contains([]string{"1", "on", "yes", "true"}, strings.ToLower(text))
}
