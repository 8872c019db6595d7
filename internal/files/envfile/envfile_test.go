package envfile_test

import (
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"sandbox-mcp/internal/files/envfile"
	"sandbox-mcp/internal/files/folder"
	"sandbox-mcp/internal/support/mask"
	"sandbox-mcp/test/testenv/gittest"
)

func maskerOf(content string) *mask.Masker {
	return mask.New(envfile.Secrets([]byte(content))...)
}

// In each file, the secrets stand between « and ».
var marked = []string{
	"PORT=3000\nAPI_KEY=«made4up»\nDEBUG=true",
	"export API_KEY = «made4up» # ours # really\nexport\tB_TOKEN='«made 4 up»'",
	`DB_PASSWORD="«pa\"ss\\w$ord#1»" # note`,
	"DB_PASSWORD=«ab$CD123»\nOTHER_SECRET=«ab#cd%41»\nNODE_SECRET=`«it's4you»`",
	"what is this line\n[section]\nBAD=\"never closed\nSECRET=«made4up»\nX=\"1\"",
	"SECRET=\"«never4closed»\nPORT=1",
	"# OLD_TOKEN=«former4one»\nTOKEN=«first4one»\nTOKEN=«second4one»",
	"api-key: «made4up»\nstripe.secretKey=«other4one»\nset NPM_AUTH=«third4one»",
	"DATABASE_URL=postgres://app:«p@ss4w0rd»@db:5432/app\nCACHE=redis://:«r%40ndom»@cache\nURL=https://me@host/a?mail=a@b",
	"DATABASE_URL=postgres://postgres:«postgres»@db/postgres\nPOSTGRES_PASSWORD=«postgres»\nPOSTGRES_USER=postgres\nPIN_PASS=«1234»",
	"DB=Server=db;User Id=sa;Password=«made4up»;\nHOOK=https://host/x?a=1&token=«other4one»",
	"SENTRY=https://«0123456789abcdef0123456789abcdef»@host/1",
	"PAYMENTS=«sk_test_" + "0123456789abcdef»\n# was «ghp_" + "0123456789abcdefghij0123456789»",
	"PRIVATE_KEY=\"«-----BEGIN PRIVATE KEY-----»\n«bWFkZSB1cCBmb3IgYSB0ZXN0»\n«Kw==»\n«-----END PRIVATE KEY-----»\"\nPORT=1",
	`SIGNER="-----BEGIN PRIVATE KEY-----\n«bWFkZSB1cCBmb3IgYSB0ZXN0»\n-----END PRIVATE KEY-----"`,
	"AUTHORIZATION=Bearer «made4up»\nPASSPHRASE=«correct horse battery»\nPASSWORD=«größe§12»",
	"MAX_TOKENS=100000\nTOKEN_URL=https://host/token\nKEY_FILE=a1/b2\nTLS_KEY=./certs/a1.pem\nUSE_TOKEN=true\nAPI_KEY=\nD_KEY= # none4yet\nA_KEY=your-key-here\nB_KEY=${A_KEY}\nC_KEY=***",
}

func TestSecretsInFilesAsPeopleSaveThem(t *testing.T) {
	for _, file := range marked {
		for _, end := range []string{"\n", "\r\n", "\r", " \n\n"} {
			if end == " \n\n" && strings.Contains(file, "KEY-----»") {
				continue
			}
			file := strings.ReplaceAll(file, "\n", end)
			plain, want := strings.NewReplacer("«", "", "»", "").Replace(file), ""
			for i, part := range strings.Split(strings.ReplaceAll(file, "»", "«"), "«") {
				want += []string{part, mask.Placeholder}[i%2]
			}
			wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(plain)
			require.NoError(t, err)
			for _, saved := range []string{plain, "\ufeff" + plain, wide} {
				assert.Equal(t, want, maskerOf(saved).Mask(plain), "%q", saved)
			}
		}
	}
}

func TestSecretsAsProgramsPrintThem(t *testing.T) {
	m := maskerOf("A_PASSWORD=\"pa\\\"ss4\"\nURL=x://u:r%40ndom@h\nB_PASSWORD='postgres'\nC_PASSWORD=gr\xf6\xdfe12")
	assert.Equal(t, "*** *** B_PASSWORD=*** image: postgres *** ***", m.Mask("pa\"ss4 r@ndom B_PASSWORD=postgres image: postgres gr\xf6\xdfe12 größe12"))
	const wide = "\xff\xfeK\x00E\x00Y\x00=\x00a\x00b\x00c\x001\x002\x003\x00"
	assert.Equal(t, "\xff\xfeK\x00E\x00Y\x00=\x00***\x00", maskerOf(wide).Mask(wide))
}

func TestTheReaderFollowsIgnoredFiles(t *testing.T) {
	root := gittest.Isolate(t)
	index := folder.NewIndex(root)
	reader := &envfile.Reader{Root: root, Open: func(path string) (io.ReadCloser, error) { return os.Open(filepath.Join(root, path)) }}
	after := func(script string, scan bool, query envfile.Query) (found []string) {
		gittest.Sh(t, root, script)
		if scan {
			_, err := index.Scan(t.Context(), folder.ScanOptions{})
			require.NoError(t, err)
		}
		for _, file := range reader.Read(index.Last(), query) {
			found = append(found, file.Path+":"+strings.Join(file.Secrets, ","))
		}
		return found
	}
	assert.Equal(t, []string{"a/b/.env.local:first4"}, after(`git init -q; mkdir -p a/b node_modules; echo '.env.*' >.gitignore
for f in .env .env.example a/b/.env.local node_modules/.env.x; do echo KEY=first4 >$f; done; git add -f .env.example`, true, envfile.Query{}))
	assert.Equal(t, []string{".env:first4", "a/b/.env.local:other4"}, after("echo .env >>.gitignore; echo KEY=other4 >a/b/.env.local", false, envfile.Query{}))
	assert.Equal(t, []string{".env:first4", "a/.envrc:third4", "a/b/.env.local:other4"},
		after("rm .gitignore; echo export KEY=third4 >a/.envrc", false, envfile.Query{Also: []string{"a/.envrc"}, Global: []string{".envrc"}}))
}
