package deploy_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/rsa"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"testing"
)

const (
	apiServer = "https://127.0.0.1:6443"
	services  = "10.96.0.0/24"
)

type object = map[string]any

// A cluster is Kubernetes' own control plane, with no nodes yet.
type cluster struct {
	token  string
	client http.Client
}

func startCluster(t *testing.T, tools string) *cluster {
	// Only this test's processes share its network, so nobody checks the server's certificate.
	c := &cluster{token: rand.Text(), client: http.Client{
		Timeout: patience, Transport: &http.Transport{TLSClientConfig: &tls.Config{InsecureSkipVerify: true}},
	}}
	const dir = scratch + "/cluster"
	key, err := rsa.GenerateKey(rand.Reader, 2048)
	check(t, err)
	for name, content := range map[string]string{
		"accounts.pem": string(pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: x509.MarshalPKCS1PrivateKey(key)})),
		"tokens.csv":   c.token + ",admin,admin,system:masters",
		"config": toJSON(object{
			"apiVersion": "v1", "kind": "Config", "current-context": "test",
			"clusters": []object{{"name": "test", "cluster": object{"server": apiServer, "insecure-skip-tls-verify": true}}},
			"users":    []object{{"name": "test", "user": object{"token": c.token}}},
			"contexts": []object{{"name": "test", "context": object{"cluster": "test", "user": "test"}}},
		}),
	} {
		check(t, writeFile(dir+"/"+name, []byte(content), 0o600))
	}
	t.Setenv("KUBECONFIG", dir+"/config")
	t.Setenv("PATH", tools+":"+os.Getenv("PATH"))
	t.Setenv("GOGC", "400") // these programs spend much of their short lives starting

	daemon(t, "etcd", "etcd", "--data-dir="+dir+"/etcd", "--listen-peer-urls=http://127.0.0.1:2380",
		"--listen-client-urls=http://127.0.0.1:2379", "--advertise-client-urls=http://127.0.0.1:2379")
	daemon(t, "kube-apiserver", "kube-apiserver", "--etcd-servers=http://127.0.0.1:2379", "--cert-dir="+dir,
		"--bind-address=127.0.0.1", "--advertise-address="+gateway, "--service-cluster-ip-range="+services,
		"--token-auth-file="+dir+"/tokens.csv", "--service-account-issuer="+apiServer,
		"--service-account-key-file="+dir+"/accounts.pem", "--service-account-signing-key-file="+dir+"/accounts.pem",
		// These wait for controllers that do not run here.
		"--disable-admission-plugins=ServiceAccount,TaintNodesByCondition")
	until(t.Context(), t, "the API server", func() bool { return c.call(t.Context(), "GET", "/readyz", nil, nil) == nil })
	return c
}

func (c *cluster) startControllers(t *testing.T) {
	common := []string{"--kubeconfig=" + os.Getenv("KUBECONFIG"), "--secure-port=0", "--leader-elect=false"}
	daemon(t, "kube-scheduler", append([]string{"kube-scheduler"}, common...)...)
	daemon(t, "kube-controller-manager", append([]string{
		"kube-controller-manager", "--controllers=deployment,replicaset,daemonset,endpointslice,persistentvolume-binder",
		"--pvclaimbinder-sync-period=1s",
	}, common...)...)
}

// call makes a request of the API server. Either body may be nil.
func (c *cluster) call(ctx context.Context, method, path string, body, reply any) error {
	var content io.Reader
	if body != nil {
		content = strings.NewReader(toJSON(body))
	}
	request, err := http.NewRequestWithContext(ctx, method, apiServer+path, content)
	if err != nil {
		return err
	}
	request.Header.Set("Authorization", "Bearer "+c.token)
	if method == "PATCH" {
		request.Header.Set("Content-Type", "application/merge-patch+json")
	}
	response, err := c.client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	switch {
	case err != nil:
		return err
	case response.StatusCode >= http.StatusMultipleChoices:
		return fmt.Errorf("%s %s: %s: %s", method, path, response.Status, bytes.TrimSpace(text))
	case reply == nil:
		return nil
	}
	return json.Unmarshal(text, reply)
}

func (c *cluster) must(t *testing.T, method, path string, body, reply any) {
	t.Helper()
	check(t, c.call(t.Context(), method, path, body, reply))
}

// namespace makes one that enforces a Pod Security level.
func (c *cluster) namespace(t *testing.T, name, level string) {
	t.Helper()
	labels := object{"pod-security.kubernetes.io/enforce": level}
	c.must(t, "POST", "/api/v1/namespaces", object{"metadata": object{"name": name, "labels": labels}}, nil)
}

// in returns the path of something in a namespace.
func in(namespace, resource string) string { return "/api/v1/namespaces/" + namespace + "/" + resource }

func (c *cluster) secret(ctx context.Context, namespace, name, entry string) ([]byte, error) {
	var secret struct{ Data map[string][]byte }
	err := c.call(ctx, "GET", in(namespace, "secrets/"+name), nil, &secret)
	if err == nil && secret.Data[entry] == nil {
		err = fmt.Errorf("the Secret %s has no entry %q", name, entry)
	}
	return secret.Data[entry], err
}

// helm installs or upgrades a release, with values in YAML. It returns what helm prints.
func helm(t *testing.T, namespace, release, values string, more ...string) string {
	t.Helper()
	line := []string{"helm", "upgrade", "--install", release, "chart", "--namespace", namespace, "--values", "-"}
	printed, err := try(t.Context(), values, append(line, more...)...)
	check(t, err)
	return printed
}

// apply creates an example, after replacing pairs of words in it.
func apply(t *testing.T, namespace, example string, pairs ...string) {
	t.Helper()
	text := strings.NewReplacer(pairs...).Replace(readFile(t, "examples/"+example))
	_, err := try(t.Context(), text, "kubectl", "create", "--namespace", namespace, "--filename", "-")
	check(t, err)
}

func toJSON(value any) string {
	text, err := json.Marshal(value)
	if err != nil {
		panic(err)
	}
	return string(text)
}

// The parts of the API's objects that the tests read.
type (
	metadata struct {
		Name, Namespace, UID string
		DeletionTimestamp    string
		Labels               map[string]string
	}
	podSpec struct {
		NodeName                   string
		SecurityContext            securityContext
		InitContainers, Containers []container
		Volumes                    []volume
	}
	securityContext struct {
		RunAsUser, RunAsGroup, FSGroup *int
		Capabilities                   struct{ Add []string }
	}
	container struct {
		Name          string
		Command, Args []string
		Env           []struct {
			Name, Value string
			ValueFrom   struct {
				FieldRef     struct{ FieldPath string }
				SecretKeyRef struct{ Name, Key string }
			}
		}
		VolumeMounts []struct {
			Name, MountPath string
			ReadOnly        bool
		}
		Ports []struct {
			Name          string
			ContainerPort int
		}
		Resources                     struct{ Limits map[string]string }
		ReadinessProbe, LivenessProbe *probe
		SecurityContext               securityContext
	}
	probe struct {
		HTTPGet struct{ Path, Port string }
	}
	volume struct {
		Name     string
		EmptyDir *struct{}
		HostPath *struct{ Path, Type string }
		NFS      *struct{ Path string }
		Secret   *struct {
			SecretName  string
			DefaultMode os.FileMode
			Items       []struct{ Key, Path string }
		}
		PersistentVolumeClaim *struct{ ClaimName string }
	}
)
